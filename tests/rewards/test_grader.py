import pytest

from anchordlm import Anchor, InputError, Task, load_env
from anchordlm.rewards.grader import Grader
from anchordlm.rewards.reward import RewardSettings

TASK = Task("t7", "p", ("assert x == 1",), metadata={"bonus": 10})
SOURCE = """
from anchordlm import Splits, Task

def mine(task, anchors, text): return task.metadata["bonus"] + anchors[0].position + len(text)
def abstains(task, anchors, text): return None
def raises(task, anchors, text): return 1 / 0
def nan(task, anchors, text): return float("nan")
def words(task, anchors, text): return "good"
def both(tasks, anchors, texts): return [len(tasks) + len(text) for text in texts]
def picky(tasks, anchors, texts): return [1 / int(task.task_id) for task in tasks]
def too_few(tasks, anchors, texts): return []
def short(text): return 0
def scaled(task, anchors, text, by, plus=0): return by * len(text) + plus
def tensors(tasks, anchors, texts): return list(__import__("torch").ones(len(tasks)))
class Model:
    loads = 0
    def __init__(self, scale=1): Model.loads += 1; self.scale = 1 / scale
    def __call__(self, tasks, anchors, texts): return [self.scale * len(text) for text in texts]
class Uncallable: pass
def tasks(count: int = 1): return Splits([Task(str(number), "p") for number in range(count)], [], [])
"""


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "rewards.py").write_text(SOURCE)
    return tmp_path / "rewards.py"


def grade(*rewards):
    grader = Grader([RewardSettings(name=name, weight=weight) for name, weight in rewards])
    return grader.grade([TASK], [[Anchor("x", 3)]], ["x = 1"])[0]


def test_rewards_are_found_in_three_ways_and_weighted(plugin):
    result = grade(("tests", 2.0), ("anchordlm.rewards:syntax", 0.25), (f"{plugin}:mine", -0.5))
    assert result.rewards == {"tests": 1, "syntax": 1, "mine": 18}
    assert result.reward == 2 + 0.25 - 9


def test_one_part_without_a_value_leaves_the_rollout_unscored(plugin):
    assert grade(("tests", 1.0), (f"{plugin}:abstains", 1.0)).reward is None


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("{}:raises", "'raises' raised ZeroDivisionError.*task t7"),
        ("{}:nan", "returned nan on task t7"),
        ("{}:too_few", "a value for each"),
        ("{}:words", "Return a finite number"),
        ("{}:short", r"must take \(task, anchors, text\).*TRL.*verl"),
        ("{}:Uncallable", r"must take \(task, anchors, text\).*TRL.*verl"),
        ("{}:scaled", "options of the reward 'scaled' don't fit it: missing a required argument: 'by'"),
        ("{}:mien", "Did you mean 'mine'"),
        ("absent.py:mine", "no file absent.py"),
        ("absent:mine", "write absent.py:function"),
        ("test", "Did you mean 'tests'"),
    ],
)
def test_broken_rewards_name_the_fix(plugin, name, message):
    with pytest.raises(InputError, match=message):
        grade((name.format(plugin), 1.0))


def test_a_users_env_has_its_options_checked(plugin):
    assert len(load_env(f"{plugin}:tasks", count=3).train) == 3
    with pytest.raises(InputError, match=r"'env\.cuont'. Did you mean 'count'"):
        load_env(f"{plugin}:tasks", cuont=3)
    with pytest.raises(InputError, match="valid integer"):
        load_env(f"{plugin}:tasks", count="3")


def test_a_batched_reward_gets_lists_and_its_error_names_the_task(plugin):
    batch = [Task(name, "p", "assert x") for name in "301"], [[]] * 3, ["x", "x=1", ""]
    assert [each.reward for each in Grader([RewardSettings(name=f"{plugin}:both")]).grade(*batch)] == [4, 6, 3]
    with pytest.raises(InputError, match=r"'picky' raised ZeroDivisionError.*\(task 0,"):
        Grader([RewardSettings(name=f"{plugin}:picky")]).grade(*batch)


def test_options_go_to_a_function_or_to_a_class_that_is_built_once_and_late(plugin):
    scaled = {"name": f"{plugin}:scaled", "options": {"by": 2}}
    again = scaled | {"label": "again", "options": {"by": 3, "plus": 1}}
    grader = Grader([scaled, again, {"name": f"{plugin}:Model", "options": {"scale": 10}}, f"{plugin}:tensors"])
    assert grader.rewards[2].source.loads == 0
    for _ in range(2):
        (result,) = grader.grade([TASK], [[]], ["x = 1"])
        assert result.rewards == {"scaled": 10, "again": 16, "Model": 0.5, "tensors": 1}
    assert grader.rewards[2].source.loads == 1
    with pytest.raises(InputError, match="give one a label"):
        Grader([scaled, scaled])
    with pytest.raises(InputError, match="Did you mean 'scale'"):
        Grader([{"name": f"{plugin}:Model", "options": {"scael": 1}}])
    with pytest.raises(InputError, match="Building the reward 'Model' raised ZeroDivisionError"):
        Grader([{"name": f"{plugin}:Model", "options": {"scale": 0}}]).grade([TASK], [[]], [""])


@pytest.mark.parametrize("language", ["text", "python"])
def test_a_task_with_nothing_to_judge_by_gets_no_verdict_and_keeps_its_constraints(language):
    task = Task("t", "Write a poem.", constraints="use phrase moon", language=language)
    grader = Grader(["constraints", lambda task, anchors, text: len(text)])
    (result,) = grader.grade([task], [[]], ["Oh, the moon!"])
    assert (result.status, result.passed, result.success, result.valid_syntax) == (None,) * 4
    assert (result.constraints_met, result.reward) == (True, 14)
    with pytest.raises(InputError, match="In place of the reward 'success'"):
        Grader(["success"]).check_tasks([task])
    with pytest.raises(InputError, match="to every task, or to none"):
        grader.check_tasks([task, TASK])
