import shutil

from anchordlm import Anchor, Decoding, Hole, Rollout, Task, load_backbone, load_policy, load_recipe, migrations, train
from anchordlm.core.canvas import Gap, Revision
from anchordlm.rewards.grader import Grader
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.rollouts.ranking import scored
from anchordlm.training.settings import WarmStart
from anchordlm.training.validation import Validation, _example, best_point, summary
from anchordlm.training.warm_start import own_answers
from anchordlm.utils.storage import write_lines


def test_success_decides_then_the_reward_then_the_later_step():
    rows = [(0, 0.5, 0.9), (1, 0.6, 0.7), (2, 0.6, 0.7), (3, 0.6, 0.1)]
    points = [dict(zip(("step", "success_rate", "reward"), row, strict=True)) for row in rows]
    points = migrations.with_task_values(points)
    assert best_point(points)["step"] == 2
    assert best_point([point | {"success_rate": None} for point in points])["step"] == 0


def test_checkpoints_are_compared_on_the_tasks_that_both_have_a_value_for(tmp_path):
    rewards = [[-9, -3, -2], [None, -4, -3], [None, None, None], [-8, None, -1]]
    points = [{"step": step, **scored(success_rate=[None] * 3, reward=own)} for step, own in enumerate(rewards)]
    assert [best_point(points[:count])["step"] for count in (2, 3, 4)] == [0, 0, 3]
    write_lines(tmp_path / "validation.jsonl", points)
    curve, conclusion = summary(tmp_path).values()
    assert [(point["reward"], point["tasks"]) for point in curve] == [(-2, 1), (-3, 1), (None, 0), (-1, 1)]
    assert "the 2 of 3 validation tasks" in conclusion and "from a reward of -5.500 to a reward of -4.500" in conclusion


def test_an_early_point_with_no_values_by_task_is_compared_by_its_means(tmp_path):
    later = {"step": 2, **scored(success_rate=[1, None, 0], reward=[1, None, 0])}
    write_lines(tmp_path / "validation.jsonl", [{"step": 0, "success_rate": 0.25, "reward": 0.25}, later])
    curve, conclusion = summary(tmp_path).values()
    assert [(point["success_rate"], point.get("tasks")) for point in curve] == [(0.25, None), (0.5, 2)]
    assert conclusion.startswith("On validation tasks GRPO went from 25.0% success to 50.0% success.")


def test_a_policy_that_got_worse_is_not_handed_over(debug_recipe, finished_run, tmp_path, monkeypatch, jsonl):
    run = shutil.copytree(finished_run, tmp_path / "run")
    for folder in ("policy", "checkpoints"):
        shutil.rmtree(run / folder)
    for file in ("results.json", "validation.jsonl"):
        (run / file).unlink()
    measure = Validation._measure
    monkeypatch.setattr(
        Validation, "_measure", lambda self, step: measure(self, step) | {"success_rate": 1 / (1 + step)}
    )
    results = train(load_recipe(debug_recipe), run)
    assert "added nothing" in results["validation"]["conclusion"]
    start, kept, last = (run / name for name in ("warm_start", "policy", "checkpoints/grpo/checkpoint-12"))
    weights = [(folder / "model.safetensors").read_bytes() for folder in (start, kept, last)]
    assert weights[0] == weights[1] != weights[2]
    policy = load_policy(last)
    assert len(policy.propose(load_backbone(run / "backbone"), ["f: sum"])) == 1
    assert [row["step"] for row in jsonl(run / "validation.jsonl")] == [0, 12]


def test_points_from_before_a_reward_was_fixed_are_measured_again(model_folder, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(f"Prompt {number}" for number in range(40)))
    reward = "def size(task, anchors, text):\n    return "
    settings = {
        "device": "cpu",
        "env": {"name": "text", "data": tmp_path / "prompts.txt"},
        "backbone": {"model": model_folder("modernbert")},
        "decoding": {"length": 4, "steps": 2},
        "policy": {"kind": "scorer"},
        "grpo": {"steps": 4, "batch_size": 8, "validate_every": 2, "save_every": 2},
        "rewards": [f"{tmp_path / 'size.py'}:size"],
        "evaluation": {"arms": ["policy"]},
    }
    (tmp_path / "size.py").write_text(reward + "100")
    train(load_recipe(settings), run := tmp_path / "run")
    for folder in ("policy", "checkpoints/grpo/checkpoint-4"):
        shutil.rmtree(run / folder)
    (run / "results.json").unlink()
    (tmp_path / "size.py").write_text(reward + "0.5")
    points = train(load_recipe(settings), run)["validation"]["points"]
    assert [(point["step"], point["reward"]) for point in points] == [(0, 0.5), (2, 0.5), (4, 0.5)]


def test_each_round_has_its_own_conclusion(tmp_path):
    for number, rates in enumerate([(0.2, 0.6), (0.7, 0.5)], 1):
        points = [{"step": step, "success_rate": rate, "reward": rate} for step, rate in enumerate(rates)]
        write_lines(tmp_path / f"rounds/{number}/validation.jsonl", points)
    first, second = summary(tmp_path)["conclusion"].split("Round 2")
    assert "to 60.0% success" in first and "added nothing" in second


def test_own_answers_succeed_and_a_solved_task_is_not_sampled_again(backbone, tmp_path):
    asked = []

    def verifier(task, text):
        asked.append(task.task_id)
        return task.task_id == "easy" or (task.task_id == "third" and asked.count("third") == 3)

    tasks = [Task(name, name, verifier=verifier) for name in ("easy", "third", "never")]
    engine = RolloutEngine(backbone, Decoding(length=12, steps=2, suppress_end="ban"), Grader(["success"]))
    answers = own_answers(engine, WarmStart(draft_samples=5, draft_temperature=5.0), tasks, 0, tmp_path / "a.jsonl")
    assert [(len(answers[task.task_id]), asked.count(task.task_id)) for task in tasks] == [(1, 1), (1, 3), (0, 5)]
    assert answers["easy"] == [engine.denoise(tasks[:1], [[]], 0)[0].text]


def test_the_log_shows_what_was_written_or_edited():
    hole = Task("t", "", hole=Hole("x" * 80 + " The farm was", "."))
    line = _example(hole, Rollout(" old\n", [], [Anchor(" old", 0)], [], 1))
    assert line.startswith("'...xxx") and line.endswith("The farm was<hole>' -> ' old\\n', with ' old' pinned")
    draft, edit = Task("t", "", draft="min(x)"), Revision("min(x)", (Gap(0, 3, 1),), ("max",))
    assert _example(draft, Rollout("max(x)", [], [], [], 1, revisions=(edit,))) == "t: 'min' -> 'max'"
    assert _example(draft, Rollout("min(x)", [], [], [], 1)) == "t: the draft was kept"
