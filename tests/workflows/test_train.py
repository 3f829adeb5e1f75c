"""Whole runs of `train`: what they write, where they start from, and the shipped recipes."""

import json
import shutil
from pathlib import Path
from statistics import fmean, stdev
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import yaml
from safetensors.torch import load_file
from typer.testing import CliRunner

from anchordlm import InputError, load_backbone, load_policy, load_recipe, load_results, train
from anchordlm.cli import app
from anchordlm.recipes.loading import shipped_paths

EXAMPLE = Path(__file__).parents[2] / "examples/own_tasks"

CONFORMANCE = Path(__file__).parents[1] / "conformance"

GPU_RECIPES = sorted(name for name in shipped_paths() if name.endswith(("_code", "_math", "_24gb", "_writer")))


def weights(folder):
    return load_file(next(folder.glob("*.safetensors")))


def test_the_folder_holds_the_recipe_versions_and_metrics(finished_run, debug_recipe, jsonl):
    assert load_recipe(finished_run / "recipe.yaml") == load_recipe(debug_recipe, ["policy.kind=writer"])  # no holes
    assert {"anchordlm", "torch", "trl"} <= json.loads((finished_run / "anchordlm.json").read_text())["versions"].keys()
    row = [row for row in jsonl(finished_run / "metrics.jsonl") if "reward" in row][-1]
    logged = {
        "reward/success",
        "reward/letters",
        "anchors/valid",
        "anchors/distinct",
        "entropy",
        "frac_reward_zero_std",
    }
    assert logged | {f"time/{stage}" for stage in ("propose", "denoise", "rewards", "update")} <= row.keys()
    expected = row["reward/success"] + 0.5 * row["reward/letters"] - 0.5 * (1 - row["anchors/valid"])
    assert row["reward"] == pytest.approx(expected, abs=1e-5)


def test_a_finished_run_is_left_as_it_is(finished_run, debug_recipe, no_weights):
    def contents():
        return {path: path.read_bytes() for path in finished_run.rglob("*") if path.is_file() and path.name != ".lock"}

    before = contents()
    assert len(train(load_recipe(debug_recipe), finished_run)["rows"]) == 8
    assert contents() == before


def test_tasks_without_references_have_no_oracle_and_a_changed_file_is_refused(model_folder, tmp_path, jsonl):
    folder = shutil.copytree(EXAMPLE, tmp_path / "example")
    tasks = [{**task, "reference": None} for task in jsonl(folder / "tasks.jsonl")]
    (folder / "tasks.jsonl").write_text(json.dumps(tasks))
    changes = [f"backbone.model={model_folder('bert')}", f"policy.model={model_folder('llama')}", "decoding.length=8"]
    changes += ["warm_start.steps=2", "warm_start.search_tasks=2", "grpo.steps=2"]
    recipe = load_recipe(folder / "recipe.yaml", [*changes, f"env={{name: code, data: {folder}/tasks.jsonl}}"])
    assert "oracle" not in [row["arm"] for row in train(recipe, tmp_path / "run")["rows"]]
    (folder / "tasks.jsonl").write_text(json.dumps(tasks[1:]))
    with pytest.raises(InputError, match="its tasks differ"):
        train(recipe, tmp_path / "run")


@pytest.mark.parametrize(
    "policy",
    ["{{model: {llama}, lora: {{rank: 2}}, max_tokens: 2}}", "{{kind: scorer}}", "{{model: {llama}}}"],
    ids=["lora", "scorer", "whole"],
)
def test_grpo_starts_from_a_saved_policy(brief, model_folder, tmp_path, policy):
    first, second = tmp_path / "first", tmp_path / "second"
    train(brief("policy=" + policy.format(llama=model_folder("llama")), "grpo.optimizer=adamw"), first)
    train(brief(f"policy={{model: {first}}}", "seed=1", "grpo.validate_every=0"), second)
    torch.testing.assert_close(weights(second / "warm_start"), weights(first / "policy"), atol=0, rtol=0)
    ours, theirs = load_policy(second).card, load_policy(first).card
    assert (ours.lora, ours.base_model, ours.limits, ours.scorer) == (
        theirs.lora,
        theirs.base_model,
        theirs.limits,
        theirs.scorer,
    )
    assert train(load_recipe(second / "recipe.yaml"), second)["seed"] == 1


def test_several_seeds_give_one_table(brief, debug_recipe, tmp_path):
    (tmp_path / "p.txt").write_text("\n".join(f"prompt {number}" for number in range(12)))
    changes = [f"env={{name: text, data: {tmp_path}/p.txt}}", f"rewards=['{debug_recipe.parent}/mine.py:letters']"]
    recipe = brief(*changes, "seeds=[0, 5]", "decoding.length=12")
    (tmp_path / "seeds.yaml").write_text(yaml.safe_dump(recipe.model_dump(exclude_unset=True)))
    command = ["train", str(tmp_path / "seeds.yaml"), "--out", str(tmp_path / "out")]
    printed = CliRunner().invoke(app, command, catch_exceptions=False)
    assert "2 training seeds" in printed.stdout and "SD of" in printed.stdout
    pooled, *runs = (
        json.loads((tmp_path / "out" / name / "results.json").read_text()) for name in ("", "seed-0", "seed-5")
    )
    alone = train(load_recipe(recipe, ["seeds=null", "seed=5"]), tmp_path / "alone")
    for index, row in enumerate(pooled["rows"]):
        scores = [run["rows"][index]["mean_reward"] for run in runs]
        assert scores[1] == alone["rows"][index]["mean_reward"] != scores[0]
        assert list(row["by_seed"].values()) == pytest.approx(scores)
        assert (row["mean_reward"], row["seed_sd"]) == pytest.approx((fmean(scores), stdev(scores)))
    assert (tmp_path / "out/report.html").exists() and load_recipe(tmp_path / "out/recipe.yaml").seeds == [0, 5]
    with pytest.raises(InputError, match="a policy for each seed"):
        load_policy(tmp_path / "out")
    assert load_recipe(tmp_path / "out/recipe.yaml", ["seed=5"]).seeds is None


def test_a_template_is_an_arm_and_one_of_a_scorers_choices(brief, tmp_path, jsonl):
    templates = "templates={tagged: {-1: ' # the end, at last', 0: 'def f'}}"
    results = train(brief(templates, "policy={kind: scorer}", "evaluation.arms=[tagged, policy]"), tmp_path)
    assert [row["arm"] for row in results["rows"]] == ["none", "policy", "tagged"]
    texts = [line["text"] for line in jsonl(tmp_path / "rollouts.jsonl") if line["arm"] == "tagged"]
    assert len(texts) == 6 and all(text.startswith("def f") and text.endswith(" # the end, at last") for text in texts)
    policy = load_policy(tmp_path)
    (menu,) = policy.menus(load_backbone(policy.backbone), ["x"])
    assert '@0 "def f" @-1 " # the end, at last"' in [choice.text for choice in menu.choices]


def test_the_controls_pin_as_much_as_a_template_that_the_policy_chose(brief, tmp_path, jsonl, monkeypatch):
    monkeypatch.setattr("anchordlm.policy.scorer.ScorerPolicy.choose", lambda _, menu, *rule: menu.choices[-1])
    changes = ["templates={t: {-1: ' # the end, at last', 0: def}}", "policy={kind: scorer, scorer: {menu: [lengths]}}"]
    train(brief(*changes, "grpo.steps=0", "evaluation.arms=[policy, shuffled, random_position]"), tmp_path)
    lines = [line for line in jsonl(tmp_path / "rollouts.jsonl") if line["arm"] != "none"]
    assert {len([*line["anchors"], *line.get("cut_off", ())]) for line in lines} == {2}


def test_rewards_that_never_differ_get_a_warning(finished_run, debug_recipe, tmp_path, caplog):
    (tmp_path / "flat.py").write_text("def flat(task, anchors, text):\n    return 0.5\n")
    changes = [f"backbone={{model: {finished_run}/backbone}}", "finetune=null", f"rewards=['{tmp_path}/flat.py:flat']"]
    changes += ["policy={kind: scorer, scorer: {menu: [tokens]}}", "grpo.steps=32", "grpo.save_every=99"]
    train(load_recipe(debug_recipe, [*changes, "evaluation.arms=[none]"]), tmp_path / "run")
    assert caplog.text.count("the rewards have been equal for 30 steps, at a mean of 0.50") == 1


@pytest.mark.parametrize("mode", ["colocate", "server"])
def test_the_policy_is_sampled_through_trls_vllm_hook(brief, finished_run, tmp_path, monkeypatch, jsonl, mode):
    made = []

    class Engine:
        """In place of TRL's client for vLLM, which needs a GPU."""

        return_sampling_mask = False
        settings = {"model_config": {"logprobs_mode": "processed_logprobs", "return_sampling_mask": False}}  # noqa: RUF012
        vllm_client = SimpleNamespace(get_server_info=lambda: Engine.settings)

        def __init__(self, **options):
            self.options, self.syncs = options, 0
            made.append(self)

        def sync_weights(self):
            self.syncs += 1

        def sleep(self):
            """TRL calls this after each batch of rollouts, from 1.21 on."""

        def generate(self, prompts, **_):
            tokenizer = self.options["processing_class"]
            ids = [*tokenizer.encode('@0 "x"'), tokenizer.eos_token_id]
            return prompts, [ids] * len(prompts), [[[-1.0]] * len(ids)] * len(prompts), None, None

    changes = [f"backbone.model={finished_run}/backbone", "warm_start.steps=0", "evaluation.arms=[none]"]
    recipe = brief(*changes, f"grpo.vllm.mode={mode}")
    monkeypatch.setattr("anchordlm.training.policy_trainer.find_spec", lambda name: None)
    with pytest.raises(InputError, match="extra `vllm`"):
        train(recipe, tmp_path)
    monkeypatch.setattr("anchordlm.training.policy_trainer.find_spec", lambda name: True)
    monkeypatch.setattr("trl.trainer.grpo_trainer.VLLMGeneration", Engine)
    train(recipe, tmp_path)
    (engine,) = made
    assert (engine.options["mode"], engine.syncs) == (mode, 2)
    assert engine.options["server_base_url"] == ("http://127.0.0.1:8000" if mode == "server" else None)
    assert jsonl(tmp_path / "metrics.jsonl")[0]["anchors/valid"] == 1
    made.clear()
    rounds = ["finetune={steps: 0}", "alongside={rounds: 2, steps: 0}"]
    train(load_recipe(recipe, rounds), tmp_path / "rounds")
    assert [engine.syncs for engine in made] == [4]


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch sees a GPU")
def test_a_gpu_recipe_never_falls_back_to_the_cpu(tmp_path, monkeypatch, no_weights):
    old = RuntimeError("The NVIDIA driver on your system is too old (found version 11040). Please update it.")
    monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=old))
    for name in GPU_RECIPES:
        with pytest.raises(InputError, match=r"sees no GPU .*too old \(found version 11040\)\)"):
            train(name, tmp_path)


@pytest.mark.parametrize("name", GPU_RECIPES)
def test_a_gpu_recipe_passes_check_and_runs_a_step(name, model_folder, tmp_path, monkeypatch, jsonl):
    """With a conformance checkpoint, a tiny policy and three short tasks in the set's own layout."""
    monkeypatch.setattr("anchordlm.evaluation.tuned_arms._SPAN_DRAWS", 20)
    is_code = load_recipe(name).env.name == "mbpp"
    code = [{"task_id": n, "text": f"{n}", "code": "x = 1", "test_list": ["assert x == 1"]} for n in (11, 511, 601)]
    for split, count in (("train", 10), ("test", 1)):
        records = (
            code[count > 1 :][: 1 + (count > 1)]
            if is_code
            else [{"question": f"{split}{n}", "answer": "#### 1"} for n in range(count)]
        )
        (tmp_path / f"{split}.json").write_text(json.dumps(records))
    family = "llada" if "llada" in name else "a2d_qwen3" if "24gb" in name else "dream"
    overrides = [
        f"backbone.model={CONFORMANCE}/{family}",
        f"policy.model={model_folder('llama')}",
        f"env.data={tmp_path}",
    ]
    overrides += [
        "decoding.length=32",
        "decoding.steps=2",
        "grpo.steps=1",
        "evaluation.fixed_candidates=1",
    ]
    revises = load_recipe(name).policy.kind == "reviser"
    overrides += ["grpo.batch_size=16", "decoding.tries=2"] if revises else ["warm_start.steps=1"]
    checked = CliRunner().invoke(app, ["check", name, *overrides], catch_exceptions=False)
    assert checked.exit_code == 0 and "Estimated memory on each GPU: 1." in checked.stdout
    arms = {row["arm"] for row in train(load_recipe(name, [*overrides, "device=cpu"]), tmp_path / "run")["rows"]}
    assert {"none", "none_tuned", "warm_start", "policy"} <= arms and (revises or len(arms) == 8)
    assert any("reward" in row for row in jsonl(tmp_path / "run/metrics.jsonl"))


@pytest.mark.cuda
def test_the_whole_loop_on_a_gpu(debug_recipe, tmp_path):
    assert train(load_recipe(debug_recipe, ["device=cuda"]), tmp_path)["device"].startswith("cuda")


def test_a_row_says_what_its_arm_changed_in_the_decoding(finished_run):
    rows = {row.arm: row for row in load_results(finished_run).rows}
    assert (rows["none"].decoding["steps"], rows["none"].decoding_changes) == (2, {})
    assert (rows["none_full"].decoding_changes, rows["oracle"].decoding_changes) == ({"steps": None}, {"snap": 0})
