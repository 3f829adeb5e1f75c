import dataclasses
import re

import numpy as np
import pytest
import yaml
from trl import GRPOConfig

from anchordlm import Decoding, InputError, Recipe, load_comparison, load_recipe, rewards
from anchordlm.recipes.loading import load_any, shipped_paths

PLAIN = "env: {name: generated}\nbackbone: {model: some/model}\n"


def test_shipped_recipes_load_by_name():
    assert load_recipe("mbpp_guesser_cpu").policy.lora.rank == 16
    assert all(load_any(name, []) == load_any(path, []) for name, path in shipped_paths().items())


def test_overrides():
    changes = ["grpo.learning_rate=1e-5", "rewards.1.weight=2", "evaluation.arms=[policy]", "env.test=9", "seed=3"]
    recipe = load_recipe("quickstart", changes)
    assert (recipe.grpo.learning_rate, recipe.rewards[1].weight, recipe.evaluation.arms) == (1e-5, 2.0, ["policy"])
    assert (recipe.env.test, recipe.seed, recipe.grpo.steps) == (9, 3, load_recipe("quickstart").grpo.steps)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("grpo.stpes=3", "Unknown key 'grpo.stpes'. Did you mean 'steps'?"),
        ("GRPO.steps=3", "Did you mean 'grpo'?"),
        ("policy.lora.rnak=3", "Did you mean 'rank'?"),
        ("rewards.0.wieght=3", "Did you mean 'weight'?"),
        ("grpo.steps=many", "grpo.steps: should be a valid integer, not 'many'"),
        ("grpo.steps=true", "valid integer"),
        ("grpo.steps=-1", "greater than or equal to 0"),
        ("grpo.learning_rate=.nan", "finite"),
        ("grpo.batch_size=10", "multiple of group_size"),
        ("decoding.order=best", "'left_to_right'"),
        ("rewards=[3]", "expected a section with keys (name, weight, options, label)"),
        ("rewards.5.weight=1", "numbered from 0"),
        ("seed.x=1", "plain value"),
        ("finetune=null", "needs a finetune section"),
        ("policy.lora.rank=4", "LoRA adapts a pretrained model"),
        ("decoding.step=3", "Did you mean 'steps'?"),
        ("env={nme: code}", "Did you mean it by 'nme'?"),
        ("seed=2024-13-45", "isn't valid YAML"),
        ("steps", "KEY=VALUE"),
    ],
)
def test_mistakes_name_the_fix(override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_recipe("quickstart", [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "keys and values"),
        (PLAIN + "seed: 1\nseed: 2", "'seed' is given twice"),
        (PLAIN + "grpo:\n\tsteps: 1", "line 4"),
        (PLAIN + "a: &a [1]\nb: [*a, *a]", "alias"),
        (PLAIN + "seed: !!python/object/apply:os.getcwd []", "isn't valid YAML"),
        ("a: " + "[" * 5000, "nested more than"),
        ("#" * 200_000, "too large"),
        ("seed: 1", "Missing key 'backbone'"),
        ("backbone: {model: m}", "Missing key 'env'"),
    ],
    ids=lambda value: value[-20:],
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_recipe(tmp_path / "r.yaml")


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "a.yaml").write_text(PLAIN)
    (tmp_path / "b.yaml").write_text(PLAIN, encoding="utf-8-sig", newline="\r\n")
    assert load_recipe(tmp_path / "a.yaml") == load_recipe(tmp_path / "b.yaml")


def test_paths_start_at_the_recipe_and_those_in_overrides_at_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    for name in ("t.jsonl", "sub/t.jsonl"):
        (tmp_path / name).touch()
    (tmp_path / "sub/r.yaml").write_text("env: {name: code, data: t.jsonl}\nbackbone: {model: some/model}")
    monkeypatch.chdir(tmp_path)
    assert load_recipe("sub/r.yaml").env.data == str(tmp_path / "sub/t.jsonl")
    assert load_recipe("sub/r.yaml", ["env.data=t.jsonl"]).env.data == str(tmp_path / "t.jsonl")


def test_a_mistyped_recipe_name():
    with pytest.raises(InputError, match="Did you mean 'quickstart'"):
        load_recipe("quikstart")


def test_a_mapping_gives_what_its_file_does_and_is_left_alone(debug_recipe, monkeypatch):
    monkeypatch.chdir(debug_recipe.parent)
    settings = yaml.safe_load(debug_recipe.read_text())
    assert load_recipe(settings, ["grpo.steps=3"]) == load_recipe(debug_recipe, ["grpo.steps=3"])
    assert settings == yaml.safe_load(debug_recipe.read_text())


def test_a_mapping_takes_python_objects_that_can_be_saved(tmp_path):
    settings = {"env": {"name": "text", "data": tmp_path}, "backbone": {"model": "m"}, "seed": np.int64(3)}
    recipe = load_recipe(settings | {"rewards": (rewards.syntax, "tests"), "decoding": Decoding(steps=2)})
    assert isinstance(recipe, Recipe) and (recipe.seed, recipe.env.data) == (3, str(tmp_path))
    assert [reward.name for reward in recipe.rewards] == ["anchordlm.rewards:syntax", "tests"]
    assert recipe.decoding.model_fields_set == {"steps"}
    with pytest.raises(InputError, match="top level of a module"):
        load_recipe(settings | {"rewards": [lambda task, anchors, text: 0]})
    settings["loop"] = settings
    with pytest.raises(InputError, match="nested more than"):
        load_recipe(settings)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("loss_type=dr_gpro", "Did you mean 'dr_grpo'"),
        ("los_type=grpo", "Unknown key 'grpo.los_type'. Did you mean 'loss_type'"),
        ("epsilon=wide", "'grpo.epsilon' should be a valid number"),
        ("num_generations=4", "through grpo.group_size"),
        ("shuffle_dataset=true", "can't be changed"),
    ],
)
def test_settings_for_trl_are_checked(change, message):
    with pytest.raises(InputError, match=message):
        load_recipe("quickstart", [f"grpo.{change}"])


def test_none_of_trls_settings_is_taken_for_a_mistyped_key_of_ours():
    for field in dataclasses.fields(GRPOConfig):
        try:
            load_recipe("quickstart", [f"grpo.{field.name}=[[]]"] * field.init)
        except InputError as error:
            assert "Unknown key" not in str(error)


def test_a_recipe_changes_the_one_that_it_extends_key_by_key(tmp_path):
    (tmp_path / "r.yaml").write_text(
        "extends: quickstart\ngrpo: {steps: 7}\nrewards: [tests]\nbackbone: {size: {heads: 2}}"
    )
    changes = ["grpo.steps=7", "rewards=[tests]", "backbone.size.heads=2"]
    assert load_recipe(tmp_path / "r.yaml") == load_recipe("quickstart", changes)
    assert load_recipe({"extends": tmp_path / "r.yaml", "seed": 2}) == load_recipe("quickstart", [*changes, "seed=2"])
    assert load_any({"extends": "compare_cpu", "seeds": [4]}, []) == load_any("compare_cpu", ["seeds=[4]"])


def test_each_extended_recipe_keeps_its_own_paths(tmp_path):
    (tmp_path / "base").mkdir()
    for name in ("t.jsonl", "base/t.jsonl"):
        (tmp_path / name).touch()
    (tmp_path / "base/a.yaml").write_text("env: {name: code, data: t.jsonl}\nbackbone: {model: some/model}")
    (tmp_path / "base/b.yaml").write_text("extends: a.yaml")
    (tmp_path / "c.yaml").write_text("extends: base/b.yaml")
    assert load_recipe(tmp_path / "c.yaml").env.data == str(tmp_path / "base/t.jsonl")


def test_another_env_a_template_and_one_seed_replace_the_extended_recipes(tmp_path):
    parent = "env: {name: infill, source: mbpp}\nbackbone: {model: m}\nseeds: [0, 1]\ntemplates: {a: {0: x}, b: {0: y}}"
    (tmp_path / "a.yaml").write_text(parent)
    changes = {"env": {"name": "gsm8k"}, "seed": 5, "templates": {"a": {1: "z"}}}
    recipe = load_recipe({"extends": tmp_path / "a.yaml", **changes})
    assert (recipe.env.model_dump(), recipe.seed, recipe.seeds) == ({"name": "gsm8k"}, 5, None)
    assert recipe.templates == {"a": {"1": "z"}, "b": {"0": "y"}}


def test_a_recipe_may_switch_off_a_key_that_it_inherits_but_not_add_a_useless_one():
    pretrained = {"extends": "quickstart", "backbone": {"model": "some/model"}}
    assert load_recipe(pretrained).backbone.model == "some/model"
    with pytest.raises(InputError, match=r"backbone\.size\.layers would have no effect"):
        load_recipe(pretrained | {"backbone": {"model": "some/model", "size": {"layers": 9}}})


@pytest.mark.parametrize(
    ("parent", "message"),
    [("a.yaml", "extends itself"), ("b.yaml", "extends itself"), ("quikstart", "Did you mean"), ("[a, b]", "one file")],
)
def test_a_bad_recipe_to_extend(tmp_path, parent, message):
    (tmp_path / "a.yaml").write_text(f"extends: {parent}")
    (tmp_path / "b.yaml").write_text("extends: a.yaml")
    with pytest.raises(InputError, match=message):
        load_recipe(tmp_path / "a.yaml")


@pytest.mark.parametrize(
    "override",
    [
        *(f"decoding.{key}=off" for key in ("remask", "suppress_end", "cache", "threshold")),
        *("grpo.vllm=off", "policy.lora=none", "policy.lora=None", "backbone.adapter=none", "backbone.quantize=off"),
        *("evaluation.tasks=all", "logging.report_to=none", "cache=none"),
    ],
)
def test_defaults_are_accepted_as_the_docs_spell_them(debug_recipe, override):
    assert load_recipe(debug_recipe, [override]).model_dump() == load_recipe(debug_recipe).model_dump()


def test_none_and_off_keep_their_meaning_where_a_key_has_its_own(debug_recipe):
    recipe = load_recipe(debug_recipe, ["grpo.scale_rewards=none", "backbone.chat=off", "rewards.0.label=none"])
    assert (recipe.grpo.scale_rewards, recipe.backbone.chat, recipe.rewards[0].label) == ("none", False, "none")
    recipe = load_comparison("compare_cpu", ["probes=on", "policies=none", "sweeps=none", "arms=all"])
    assert (recipe.probes.tasks, recipe.policies, recipe.sweeps, recipe.arms) == (32, [], {}, None)
    with pytest.raises(InputError, match="arms: should be a valid list"):
        load_comparison("compare_cpu", ["arms=none"])


def test_a_number_is_read_in_base_ten(debug_recipe):
    assert [load_recipe(debug_recipe, [f"seed={text}"]).seed for text in ("010", "1_000", "0x10")] == [10, 1000, 16]
    with pytest.raises(InputError, match="not '1:30'"):
        load_recipe(debug_recipe, ["seed=1:30"])
