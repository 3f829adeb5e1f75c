"""What goes wrong around a run gets one line that names the cause, or is put right."""

import errno
import logging
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from anchordlm import InputError, load_comparison, load_recipe, train
from anchordlm.report.page import write_report
from anchordlm.utils.logging import log
from anchordlm.utils.storage import writing


@pytest.mark.parametrize(
    ("name", "is_older"),
    [("optimizer.pt", False), ("complete", False), ("optimizer.pt", True), ("model.safetensors", True)],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(finished_run, debug_recipe, tmp_path, caplog, name, is_older):
    folder = shutil.copytree(finished_run, tmp_path / "run")
    shutil.rmtree(folder / "policy")
    (folder / "results.json").unlink()
    damaged = folder / "checkpoints/grpo/checkpoint-12" / name
    damaged.write_bytes(damaged.read_bytes()[:20])
    if is_older:
        damaged.with_name("complete").write_text("")
    with caplog.at_level(logging.INFO, "anchordlm"):
        train(load_recipe(debug_recipe), folder)
    assert f"{damaged} is cut short" in caplog.text and "Resuming grpo from step 10" in caplog.text
    weights = (load_file(run / "checkpoints/grpo/checkpoint-12/model.safetensors") for run in (folder, finished_run))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on a file's size")
@pytest.mark.parametrize("save", [lambda tensors, path: path.write_bytes(bytes(10**5)), torch.save, save_file])
def test_a_disk_that_takes_no_more_is_named(tmp_path, save):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(InputError, match=f"Can't write to {tmp_path}: .*(too large|full)"), writing(tmp_path):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (999, limits[1]))
            save({"weight": torch.zeros(10**5)}, tmp_path / "file")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_read_only_folder_gets_one_line(finished_run, monkeypatch):
    def refuse(path, *_, **__):
        raise OSError(errno.EROFS, "Read-only file system", str(path))

    monkeypatch.setattr(Path, "write_text", refuse)
    with pytest.raises(InputError, match=r"Can't write to \S+/tables/\w+\.\w+: Read-only file system"):
        write_report(finished_run)


def test_rollouts_that_are_cut_in_half_make_no_report(finished_run, tmp_path):
    folder = shutil.copytree(finished_run, tmp_path / "run")
    data = (folder / "rollouts.jsonl").read_bytes()
    (folder / "rollouts.jsonl").write_bytes(data[: len(data) // 2])
    with pytest.raises(InputError, match=r"rollouts\.jsonl lacks \d+ of the rollouts"):
        write_report(folder)


def test_rewards_that_never_differ_get_a_warning(finished_run, debug_recipe, tmp_path, caplog):
    (tmp_path / "flat.py").write_text("def flat(task, anchors, text):\n    return 0.5\n")
    changes = [f"backbone={{model: {finished_run}/backbone}}", "finetune=null", f"rewards=['{tmp_path}/flat.py:flat']"]
    changes += ["policy={kind: scorer, scorer: {menu: [tokens]}}", "grpo.steps=32", "grpo.save_every=99"]
    train(load_recipe(debug_recipe, [*changes, "evaluation.arms=[none]"]), tmp_path / "run")
    assert caplog.text.count("the rewards have been equal for 30 steps, at a mean of 0.50") == 1


def test_escape_codes_reach_no_log(caplog):
    log.warning("%s: 0 cells to run.", "a\x1b]0;title\x07")
    assert caplog.messages == ["a\\x1b]0;title\\x07: 0 cells to run."]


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


def test_words_keep_their_meaning_where_they_have_one(debug_recipe):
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
