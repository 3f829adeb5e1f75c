"""A reviser in a run, and in every command that takes a run's policy."""

import json
import random
import re

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from anchordlm import InputError, Task, load_policy, load_recipe, revise, train
from anchordlm.cli import app
from anchordlm.workflows.export import export
from anchordlm.workflows.pilot import pilot

KILLED = """
import os, signal
from anchordlm import load_recipe, train
from anchordlm.training.loop import _Recorder

def end(self, args, state, *rest, real=_Recorder.on_step_end, **more):
    if state.global_step == int(os.environ["LAST"]):
        os.kill(os.getpid(), signal.SIGKILL)
    return real(self, args, state, *rest, **more)

_Recorder.on_step_end = end
train(load_recipe(os.environ["RECIPE"], os.environ["CHANGES"].split()), os.environ["OUT"])
"""


def row(number):
    """The example only says that something is wrong. The hidden test wants the last term gone."""
    a, b, c = random.Random(number).sample(range(1, 10), 3)
    draft = f"def f(x):\n    return {a} + {b} + {c}\n"
    examples, tests = [f"assert f(0) < {a + b + c}"], [f"assert f(0) == {a + b}"]
    return {"task_id": f"t{number}", "prompt": f"Task {number}.", "draft": draft, "examples": examples, "tests": tests}


def task_of(number):
    return Task(**row(number))


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


@pytest.fixture(scope="module")
def recipe(model_folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("reviser") / "recipe.yaml"
    splits = ["train"] * 12 + ["validation"] * 10 + ["test"] * 6
    rows = (row(number) | {"split": split} for number, split in enumerate(splits))
    path.with_name("tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {
        "device": "cpu",
        "env": {"name": "repair", "data": "tasks.jsonl"},
        "backbone": {"model": model_folder("modernbert")},
        "decoding": {"length": 12, "steps": 2},
        "policy": {"kind": "reviser", "reviser": {"menu": ["deletions"]}},
        "grpo": {"steps": 12, "batch_size": 64, "learning_rate": 0.2, "save_every": 4, "validate_every": 12},
        "evaluation": {"arms": ["untrained", "policy"]},
    }
    path.write_text(json.dumps(settings))
    return path


@pytest.fixture(scope="module")
def run(recipe):
    train(load_recipe(recipe), recipe.with_name("run"))
    return recipe.with_name("run")


def successes(folder):
    return {each["arm"]: each["success_rate"] for each in json.loads((folder / "results.json").read_text())["rows"]}


def test_grpo_learns_from_tests_alone_what_no_fixed_rule_does(run, backbone):
    assert successes(run)["policy"] == 1 and successes(run)["untrained"] <= 0.5 and successes(run)["none"] == 0
    (rollout,) = revise(backbone, [task_of(99)], load_policy(run))
    assert rollout.text == row(99)["draft"][:-5] + "\n"


def test_two_processes_learn_what_one_does_and_resume_exactly(recipe, python, tmp_path, jsonl):
    """With a second try and random decoding, the processes share out tries and rollouts too."""
    changes = "decoding.tries=2 decoding.temperature=1 policy.reviser.menu=[deletions,lines] grpo.validate_every=0"
    changes += " evaluation.tasks=2 grpo.steps=4 grpo.save_every=2 grpo.batch_size=32 evaluation.arms=[policy]"
    changes += " grpo.learning_rate=0.02"
    (tmp_path / "go.py").write_text(KILLED)
    for out, last in (("broken", 3), ("broken", 0), ("unbroken", 0)):
        variables = {"RECIPE": recipe, "CHANGES": changes, "OUT": out, "LAST": last}
        done = python("go.py", processes=2, cwd=tmp_path, env=variables).wait()
        assert bool(done.returncode) == bool(last), done.stderr
    train(load_recipe(recipe, changes.split()), tmp_path / "alone")
    folders = [tmp_path / name for name in ("broken", "unbroken", "alone")]
    broken, unbroken, alone = (load_file(folder / "policy/reviser.safetensors") for folder in folders)
    assert alone["linear"].any()
    torch.testing.assert_close(broken, unbroken, atol=0, rtol=0)
    torch.testing.assert_close(unbroken, alone, atol=1e-3, rtol=0)
    texts = [[(each["text"], each.get("tries")) for each in jsonl(folder / "rollouts.jsonl")] for folder in folders]
    assert texts[0] == texts[1] == texts[2]


def test_a_seed_group_starts_from_a_saved_reviser(recipe, run, tmp_path):
    changes = [f"policy={{start: {run}}}", "grpo.steps=1", "evaluation.arms=[policy]", "seeds=[0, 1]"]
    train(load_recipe(recipe, changes), tmp_path)
    assert successes(tmp_path)["policy"] == successes(tmp_path / "seed-1")["policy"] == 1
    with pytest.raises(InputError, match=r"policy\.reviser\.menu differs"):
        train(load_recipe(recipe, [f"policy.start={run}", "policy.reviser.menu=[words]"]), tmp_path / "other")


def test_the_backbone_trains_alongside_on_the_revisers_repairs(recipe, run, tmp_path):
    changes = [f"policy={{start: {run}}}", "grpo.steps=1", "evaluation.arms=[policy]", "decoding.length=40"]
    changes += ["finetune={steps: 0, batch_size: 2}", "alongside={rounds: 1, steps: 1, tasks: 2, rollout_share: 1}"]
    rows = [json.loads(line) for line in recipe.with_name("tasks.jsonl").read_text().splitlines()]
    data = tmp_path / "tasks.jsonl"
    data.write_text("\n".join(json.dumps(each | {"reference": each["draft"][:-5]}) for each in rows))
    train(load_recipe(recipe, [*changes, f"env.data={data}"]), tmp_path / "run")
    assert load_policy(tmp_path / "run").backbone == str(tmp_path / "run/backbone")
    assert successes(tmp_path / "run")["policy"] > 0.5


def test_what_cannot_work_is_refused_before_weights_load(recipe, run, model_folder, tmp_path, request):
    reader = model_folder("gpt2")
    request.getfixturevalue("no_weights")
    assert command("check", recipe).exit_code == 0
    long = [row(number) | {"draft": row(number)["draft"] * 40} for number in range(20)]
    (tmp_path / "long.jsonl").write_text("\n".join(map(json.dumps, long)))
    uniform = ["backbone={model: scratch, family: diffusion_gemma}", "finetune={steps: 1}", "decoding={length: 64}"]
    for changes, message in [
        ([f"env.data={tmp_path / 'long.jsonl'}"], "the backbone's context is 400"),
        ([f"policy.model={reader}", "policy.reviser.menu=[tails]"], "reads only written edits"),
        ([*uniform, "env={name: generated, train: 3, validation: 2, test: 2}"], "noise has no masks"),
        ([f"reinforce={{anchors: {run}, steps: 1}}"], "only changes a finished one"),
    ]:
        with pytest.raises(InputError, match=message):
            train(load_recipe(recipe, changes), tmp_path / "run")


def test_a_pilot_gives_what_the_rules_and_the_best_edit_earn(recipe, run, tmp_path):
    printed = command("pilot", recipe, "evaluation.fixed_tasks=10", "--out", tmp_path).stdout
    found = json.loads((tmp_path / "pilot.json").read_text())
    means = {each["name"]: each["mean"] for each in found["rows"]}
    policy, rules = load_policy(run / "warm_start"), [name[5:] for name in means if name.startswith("rule/")]
    assert sorted(rules) == sorted(policy.rules) and (means["none"], means["menu"]) == (0, 1)
    assert means["rule"] == max(means[f"rule/{rule}"] for rule in rules) < 1
    assert (found["advice"]["verdict"], found["advice"]["kind"]) == ("train", "reviser")
    assert found["signal"]["reviser"]["mean"] > 0.5 and "the draft as it is" in printed
    assert "against 0.0% with the drafts as they are" in found["advice"]["sentences"][1]
    assert list(found["hours_by_stage"]) == ["loading", "warm_start", "grpo", "evaluation"]
    assert min(found["hours_by_stage"].values()) > 0


def test_a_pilot_of_own_drafts_tries_other_decodings_too(recipe, tmp_path):
    changes = ["env={name: generated, train: 3, validation: 2, test: 2}", "policy={kind: reviser}", "decoding.tries=2"]
    found = pilot(load_recipe(recipe, changes), tmp_path, 1e-9)
    assert [each["name"] for each in found["rows"] if "/" not in each["name"]] == [
        *("none", "tuned", "more_steps", "rule", "menu")
    ]
    assert pilot(load_recipe(recipe, changes), tmp_path, 1e-9)["tasks"] == 2


def test_an_exported_reviser_runs_its_cards_example(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    card, names = (export(run, tmp_path / "mine") / "README.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], names)
    assert names["rollout"].tries == 1 and "**Menu:** `deletions`" in card
    assert revise(names["backbone"], [task_of(99)], names["policy"])[0].text == row(99)["draft"][:-5] + "\n"


def test_generate_revises_each_rows_draft(run, tmp_path, jsonl):
    data, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    as_in_a_table = row(98) | {"examples": json.dumps(row(98)["examples"])}
    data.write_text("\n".join(map(json.dumps, [as_in_a_table, row(99) | {"examples": "assert f(0)"}])))
    command("generate", "--policy", run, "--input", data, "--out", out)
    assert [each["text"] for each in jsonl(out)] == [row(98)["draft"][:-5] + "\n", row(99)["draft"]]
    for changed, message in [({"draft": "x = 1"}, "holds something else"), ({"draft": "x\n" * 400}, "context is 400")]:
        data.write_text("\n".join(map(json.dumps, [row(98) | changed, row(99)])))
        with pytest.raises(InputError, match=message):
            command("generate", "--policy", run, "--input", data, "--out", out)
    assert "The policy proposes" in command("generate", "--policy", run, "def add").stderr


def test_the_harness_answers_with_the_revised_draft(run, backbone, model_folder, tmp_path):
    pytest.importorskip("lm_eval")
    from lm_eval.api.instance import Instance

    from anchordlm.harness.model import HarnessModel

    policy = load_policy(run)
    reviser = policy.settings.model_copy(update={"menu": ["tails"]})
    policy.card = policy.card.model_copy(update={"reviser": reviser})
    policy.network.rule[:2] = -999  # so that it keeps no draft
    policy.save(tmp_path / "policy")
    model, request = (
        HarnessModel(policy=str(tmp_path / "policy"), tries=2),
        Instance("generate_until", {}, ("x", {}), 0),
    )
    (expected,) = revise(backbone, [Task("t", "x")], policy, tries=2)
    assert expected.revisions and model.generate_until([request]) == [expected.text]
    assert model._args.identity() != HarnessModel(policy=str(tmp_path / "policy"))._args.identity()
    cut = HarnessModel(policy=str(run), max_length=16, truncate=True)
    with pytest.raises(InputError, match="A reviser reads the whole prompt"):
        cut.generate_until([Instance("generate_until", {}, ("x y " * 20, {}), 0)])
