"""What a run's folder refuses, resumes and extends. The stages are fakes, so nothing is trained."""

import shutil
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from anchordlm import InputError, load_recipe, train, train_backbone
from anchordlm.evaluation.arms import find_arms
from anchordlm.plan import plan_training
from anchordlm.plan.stages import TrainingStage
from anchordlm.store.run import RunStore
from anchordlm.training.checkpoints import mark_complete, newest_step
from anchordlm.utils.errors import RewardError
from anchordlm.utils.storage import EVALUATION, write_text, write_versioned
from anchordlm.workflows.runner import StageRunner

FILES = {
    "scale.py": "SCALE = 1",
    "scoring.py": "from scale import SCALE\ndef letters(task, anchors, text): return SCALE * len(set(text))",
    "weight.py": "WEIGHT = 1",
    "weighing.py": "import weight\ndef label(passage): return [weight.WEIGHT] * len(passage.ids)",
    "choices.py": """
from anchordlm import Anchor, Arm, Candidate
def offer(view): return [Candidate([Anchor("def", 0)])]
""",
    "opening.py": """
from anchordlm import Anchor, Arm
class Opening(Arm):
    def anchors(self, task, rng): return [Anchor("def", 0)]
""",
    "wanted": "1",
}
ENV = """
import pathlib
from anchordlm import Cases, Splits, Task
def env():
    wanted = int(pathlib.Path("wanted").read_text())
    tasks = [Task(str(n), f"Give {n}.", reference="def f(): return 1", %s) for n in range(6)]
    return Splits(tasks[:2], tasks[2:4], tasks[4:])
"""
ALWAYS_RIGHT = "verifier=lambda task, text: True"
RUN = Path("run")


class FakeStages:
    """Leaves what each stage would: its checkpoints, a line of metrics, and an output that names its steps."""

    def __init__(self):
        self.ran = []  # the name of each training stage that was begun
        self.stop = None  # a stage's folder and name, such as "rounds/1/grpo", with a step and an exception

    def run_stage(self, runner, stage):
        if isinstance(stage, TrainingStage):
            self._train(runner.folder / stage.folder, stage)
        if stage.output:
            steps = stage.settings.steps if isinstance(stage, TrainingStage) else 0
            write_text(runner.folder / stage.output / "steps", str(steps))

    def _train(self, folder, stage):
        self.ran.append(stage.name)
        checkpoints = folder / "checkpoints" / stage.name
        for step in range(newest_step(checkpoints) + 1, stage.settings.steps + 1):
            if self.stop and self.stop[:2] == ((stage.folder / stage.name).as_posix(), step):
                raise self.stop[2]
            write_text(folder / "metrics.jsonl", "")
            if step % 2 == 0:
                write_text(checkpoints / f"checkpoint-{step}/weights", "")
                mark_complete(checkpoints, step)

    def evaluate(self, runner, provenance):
        for arm in find_arms(runner.plan.recipe.evaluation.arms):
            write_text(runner.folder / EVALUATION / f"{arm.name}.jsonl", "")
        write_text(runner.folder / "rollouts.jsonl", "")
        write_versioned(runner.folder / "results.json", "results", provenance | {"rows": []})

    def stop_at(self, stage, step, recipe, error=KeyboardInterrupt, command=train, out=RUN):
        """Run a command until this step of this stage raises the error."""
        self.stop = stage, step, error
        with pytest.raises(error):
            command(recipe, out)
        self.stop = None


@pytest.fixture(autouse=True)
def fake(monkeypatch):
    stages = FakeStages()
    monkeypatch.setattr(StageRunner, "run_stage", lambda *given: stages.run_stage(*given))
    monkeypatch.setattr(StageRunner, "evaluate", lambda *given: stages.evaluate(*given))
    monkeypatch.setattr("anchordlm.workflows.train.write_report", lambda folder: None)
    return stages


@pytest.fixture
def recipe(tmp_path, monkeypatch, model_folder):
    """recipe(*overrides) uses the plug-ins in FILES, which are in the current folder."""
    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(project)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, text in (FILES | {"tasks.py": ENV % ALWAYS_RIGHT}).items():
        Path(name).write_text(text)
    settings = {
        "device": "cpu",
        "env": {"name": "tasks.py:env"},
        "backbone": {"model": model_folder("bert")},
        "decoding": {"length": 16, "steps": 2},
        "policy": {"kind": "scorer", "scorer": {"menu": ["choices.py:offer"]}},
        "warm_start": {"steps": 2},
        "grpo": {"steps": 4, "batch_size": 4, "group_size": 2},
        "rewards": ["scoring.py:letters"],
        "evaluation": {"arms": ["policy", "none_full", "fixed", "opening.py:Opening"]},
    }
    return lambda *changes: load_recipe(settings, changes)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def steps_of(model):
    return int((RUN / model / "steps").read_text())


def edit(name):
    Path(name).write_text(Path(name).read_text() + "\nEDITED = True\n")


def saved_arms():
    return {path.stem for path in (RUN / EVALUATION).iterdir()} - {"none"}


def test_a_run_resumes_at_its_first_unfinished_stage(recipe, fake):
    fake.stop_at("grpo", 3, recipe("finetune={steps: 2}"))
    for _ in range(2):
        train(recipe("finetune={steps: 2}"), RUN)
    assert fake.ran == ["finetune", "warm_start", "grpo", "grpo"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("grpo.steps=3", r"another run: grpo\.steps is 4 there and 3 here"),
        ("seed=1", "another run: seed is 0 there and 1 here"),
        ("warm_start.steps=4", r"another run: warm_start\.steps"),
        ("evaluation.arms=[policy]", r"another run: evaluation\.arms"),
        ("policy.scorer.menu=[lengths]", r"another run: policy\.scorer\.menu"),
        ("grpo.validate_every=0", r"another run: grpo\.validate_every"),
    ],
)
def test_another_recipe_is_refused_and_changes_no_file(recipe, change, message):
    results, before = train(recipe(), RUN), contents(RUN)
    with pytest.raises(InputError, match=message):
        train(recipe(change), RUN)
    assert train(recipe(), RUN) == results and contents(RUN) == before


@pytest.mark.parametrize(
    "change",
    ["grpo.accumulation=2", "grpo.save_every=1", "grpo.validate_every=3", "logging.every=1", "backbone.batch_size=1"],
)
def test_a_key_that_changes_no_result_may_change_on_resuming(recipe, fake, change):
    fake.stop_at("grpo", 3, recipe())
    train(recipe(change), RUN)
    assert steps_of("policy") == 4


def test_an_unfinished_run_refuses_other_rewards(recipe, fake):
    fake.stop_at("grpo", 3, recipe())
    with pytest.raises(InputError, match="another run: rewards"):
        train(recipe("rewards=[{name: scoring.py:letters, weight: 2}]"), RUN)


@pytest.mark.parametrize(("locked", "option"), [("run", "--out"), ("cache", "cache")])
def test_a_folder_that_another_command_holds_is_refused(recipe, locked, option):
    train(recipe("cache=cache"), RUN)
    with FileLock(f"{locked}/.lock"), pytest.raises(InputError, match=f"Another process .* choose another {option}"):
        train(recipe("cache=cache"), RUN)


def test_a_cache_inside_the_run_is_refused(recipe):
    with pytest.raises(InputError, match="The cache serves other runs too"):
        train(recipe("cache=run/cache"), RUN)


@pytest.mark.parametrize("seeds", ["null", "[0, 1]"])
def test_a_folder_of_the_users_own_files_is_refused(recipe, seeds):
    write_text(notes := RUN / "notes.txt", "mine")
    for out in (RUN, notes):
        with pytest.raises(InputError, match="isn't a run folder"):
            train(recipe(f"seeds={seeds}"), out)
    assert contents(RUN) == {notes: b"mine"}


@pytest.mark.parametrize(
    "grading",
    [
        "cases=Cases.of([[]], [wanted], 'f', rule='result <= expected')",
        "verifier=lambda task, text: 'def f' in text or wanted == 2",
        "tests='assert f()', metadata={'wanted': wanted}",
    ],
    ids=["outputs", "verifier", "metadata"],
)
def test_a_run_is_refused_once_what_grades_its_tasks_has_changed(recipe, grading):
    Path("tasks.py").write_text(ENV % grading)
    assert train(recipe(), RUN) == train(recipe(), RUN)
    Path("wanted").write_text("2")
    with pytest.raises(InputError, match="holds another run: its tasks"):
        train(recipe(), RUN)


def test_a_run_is_refused_once_its_corpus_has_changed(recipe):
    changes = ["policy=null", "env=null", "rewards=[success]", "finetune={steps: 2, data: {train: corpus.txt}}"]
    Path("corpus.txt").write_text("for x in xs\n\n" * 40)
    train_backbone(recipe(*changes), RUN)
    Path("corpus.txt").write_text("while n > 0\n\n" * 40)
    with pytest.raises(InputError, match=r"the content of finetune\.data differs"):
        train_backbone(recipe(*changes), RUN)


def test_a_verifier_that_raised_may_be_fixed_once(recipe, fake):
    fake.stop_at("grpo", 1, recipe(), RewardError)
    Path("tasks.py").write_text(ENV % "verifier=lambda task, text: 'def' in text")
    assert train(recipe(), RUN) == train(recipe(), RUN)
    Path("tasks.py").write_text(ENV % "verifier=lambda task, text: 'def f' in text")
    with pytest.raises(InputError, match="its tasks' verifier"):
        train(recipe(), RUN)


def test_a_project_may_move_but_not_swap_its_backbone(recipe, fake, model_folder, tmp_path, monkeypatch):
    shutil.copytree(model_folder("bert"), "model")
    fake.stop_at("grpo", 3, recipe("backbone.model=./model"))
    monkeypatch.chdir(Path.cwd().rename(tmp_path / "moved"))
    train(recipe("backbone.model=./model"), RUN)
    shutil.copytree(model_folder("roberta"), "model", dirs_exist_ok=True)
    with pytest.raises(InputError, match=r"another run: backbone\.model"):
        train(recipe("backbone.model=./model"), RUN)


def test_a_run_does_not_go_on_with_another_revision_of_a_hub_model(recipe, model_folder, hub):
    old = hub("org/tiny", model_folder("bert"), "a" * 40)
    results = train(from_hub := recipe("backbone.model=org/tiny"), RUN)
    hub("org/tiny", model_folder("modernbert"), "b" * 40)
    assert train(from_hub, RUN) == results  # nothing is left to do, so no model is loaded
    edit("opening.py")
    with pytest.raises(InputError, match=r"org/tiny was at revision a{40} when this run began"):
        train(from_hub, RUN)
    Path("opening.py").write_text(FILES["opening.py"])
    (RUN / "results.json").unlink()
    with pytest.raises(InputError, match=r"org/tiny was at revision a{40} when this run began"):
        train(from_hub, RUN)
    assert train(recipe(f"backbone.model={old}"), RUN) == results


def test_more_steps_keep_the_shorter_run_and_the_rollouts_that_need_no_policy(recipe, fake):
    train(recipe(), RUN)
    fake.stop_at("grpo", 5, recipe("grpo.steps=6"))
    assert saved_arms() == {"none_full"} and not (RUN / "results.json").exists()
    train(recipe("grpo.steps=6"), RUN)
    assert (steps_of("policy-4"), steps_of("policy"), load_recipe(RUN / "recipe.yaml").grpo.steps) == (4, 6, 6)
    assert (RUN / "results-4.json").exists() and (RUN / "rollouts-4.jsonl").exists()
    with pytest.raises(InputError, match=r"grpo\.steps is 6 there and 4 here"):
        train(recipe(), RUN)
    with pytest.raises(InputError, match="another run: rewards"):
        train(recipe("grpo.steps=8", "rewards=[{name: scoring.py:letters, weight: 2}]"), RUN)


def test_an_extension_can_be_taken_back_as_far_as_its_newest_checkpoint(recipe, fake):
    train(recipe(), RUN)
    fake.stop_at("grpo", 7, recipe("grpo.steps=4000"))
    with pytest.raises(InputError, match="4000 there and 5 here"):
        train(recipe("grpo.steps=5"), RUN)
    train(recipe("grpo.steps=6"), RUN)
    assert (steps_of("policy-4"), steps_of("policy")) == (4, 6)


def test_an_unfinished_run_that_was_never_extended_gets_no_fewer_steps(recipe, fake):
    fake.stop_at("grpo", 1, recipe())
    with pytest.raises(InputError, match="4 there and 3 here"):
        train(recipe("grpo.steps=3"), RUN)


def test_only_train_extends_grpo(recipe):
    train(recipe("finetune={steps: 2}"), RUN)
    with pytest.raises(InputError, match="4 there and 6 here"):
        train_backbone(recipe("finetune={steps: 2}", "grpo.steps=6"), RUN)
    assert steps_of("policy") == 4


def test_rounds_are_not_extended(recipe):
    rounds = ["finetune={steps: 2}", "alongside={rounds: 2, steps: 2}"]
    train(recipe(*rounds), RUN)
    with pytest.raises(InputError, match="4 there and 6 here"):
        train(recipe(*rounds, "grpo.steps=6"), RUN)


@pytest.mark.parametrize("file", ["scoring.py", "scale.py"])
def test_a_run_is_not_extended_with_an_edited_reward(recipe, file):
    train(recipe(), RUN)
    edit(file)
    with pytest.raises(InputError, match="would mix two rewards"):
        train(recipe("grpo.steps=6"), RUN)


@pytest.mark.parametrize(
    ("changes", "stage", "step", "recorded"),
    [
        ([], "grpo", 1, None),
        ([], "grpo", 3, {"stage": "grpo", "step": 2}),
        (["reinforce={steps: 4}"], "reinforce", 3, {"stage": "reinforce", "step": 2}),
        (["reinforce={steps: 4}"], "grpo", 1, {"stage": "grpo", "step": 0}),
        (
            ["finetune={steps: 2}", "alongside={rounds: 2, steps: 2}"],
            "rounds/2/grpo",
            1,
            {"stage": "grpo", "round": 2, "step": 0},
        ),
    ],
)
def test_an_edited_reward_is_recorded_once_something_was_learned_from_it(recipe, fake, changes, stage, step, recorded):
    for file in ("scale.py", "scoring.py"):  # two edits at one step make one entry
        fake.stop_at(stage, step, recipe(*changes))
        edit(file)
    results = train(recipe(*changes), RUN)
    assert results.get("reward_changes") == (recorded and [recorded | {"names": ["letters"]}])
    assert "trained_with_rewards" not in results


@pytest.mark.parametrize(
    ("file", "kept"), [("opening.py", {"policy", "none_full", "fixed"}), ("choices.py", {"none_full"})]
)
def test_an_edited_arm_or_source_drops_the_rollouts_that_depend_on_it(recipe, file, kept):
    train(recipe(), RUN)
    edit(file)
    with RunStore(RUN).open_run(plan_training(recipe())):
        assert saved_arms() == kept
    assert (RUN / "results-earlier.json").exists() and not (RUN / "results.json").exists()


@pytest.mark.parametrize(
    ("section", "file", "name"),
    [
        ("finetune={steps: 1, objective: anchored, labels: 'weighing.py:label'}", "weight.py", "label"),
        ("reinforce={steps: 1}", "scale.py", "letters"),
    ],
)
def test_a_trained_backbone_is_refused_once_the_code_that_trained_it_has_changed(recipe, section, file, name):
    changes = ["policy=null", section, *(["rewards=[success]"] if name == "label" else [])]
    train_backbone(recipe(*changes), RUN)
    edit(file)
    with pytest.raises(InputError, match=f"the code of {name}, or a module that it imports, has changed"):
        train_backbone(recipe(*changes), RUN)


def test_a_group_of_seeds_refuses_what_one_table_could_not_hold(recipe):
    for seed in (0, 5):
        train(recipe(f"seed={seed}"), RUN / f"seed-{seed}")
    for changes, message in [
        (["seeds=[9, 5]"], "also holds seed-0"),
        (["seeds=[9, 0, 5]", "decoding.steps=3"], "holds another run"),
        (["seeds=[9, 0, 5]", "rewards=[{name: scoring.py:letters, weight: 2}]"], "trained with other rewards"),
    ]:
        with pytest.raises(InputError, match=message):
            train(recipe(*changes), RUN)
    assert not (RUN / "seed-9").exists()
    with pytest.raises(InputError, match="the run of one seed"):
        train(recipe("seed=[0, 1]"), RUN / "seed-0")


def test_a_run_that_began_while_this_one_was_planned_is_refused(recipe):
    store, plan = RunStore(RUN), plan_training(recipe("seed=1"))
    train(recipe(), RUN)
    with pytest.raises(InputError, match="seed is 0 there and 1 here"), store.open_run(plan):
        pass
