"""Nothing that isn't anchordlm's own is deleted or overwritten, and a write that fails gets one line."""

import errno
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from anchordlm import (
    InputError,
    load_policy,
    load_recipe,
)
from anchordlm.plan import plan_training
from anchordlm.report.page import write_report
from anchordlm.store import Store
from anchordlm.store.run import RunStore
from anchordlm.training.checkpoints import newest_step
from anchordlm.utils.storage import atomic, write_text, write_versioned, writing
from anchordlm.workflows.export import export

RUN = Path(__file__).parents[1] / "stored/v6"


def test_an_export_leaves_a_folder_beside_it_alone(tmp_path):
    (tmp_path / "pol.partial").mkdir()
    (tmp_path / "pol.partial/notes.txt").write_text("mine")
    export(RUN, tmp_path / "pol")
    assert (tmp_path / "pol.partial/notes.txt").read_text() == "mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["pol", "pol.partial"]


def test_a_write_touches_neither_a_file_beside_it_nor_one_that_a_link_leads_to(tmp_path):
    for name in ("a.partial", "theirs"):
        (tmp_path / name).write_text("mine")
    for name in ("b", "b.partial"):
        (tmp_path / name).symlink_to(tmp_path / "theirs")
    for name in "ab":
        write_text(tmp_path / name, "ours")
    texts = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert texts == {"a": "ours", "b": "ours", "a.partial": "mine", "b.partial": "mine", "theirs": "mine"}


def test_a_write_that_fails_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), atomic(tmp_path / "model") as unfinished:
        unfinished.mkdir()
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_what_a_killed_write_left_is_removed_by_the_next_command(tmp_path):
    with atomic(tmp_path / "elsewhere/anchordlm.json") as unfinished:
        unfinished.write_text("{")
        left = shutil.copytree(unfinished.parent, tmp_path / "out" / unfinished.parent.name)
    with Store(tmp_path / "out", "pilot").open():
        assert not left.exists()


def test_a_policy_is_saved_through_a_link_to_an_empty_folder(tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "disk")
    load_policy(RUN).save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "disk/anchordlm.json").exists()


def test_more_steps_leave_a_users_own_copies_alone(tmp_path):
    run = shutil.copytree(RUN, tmp_path / "run")
    steps = load_recipe(run / "recipe.yaml").grpo.steps
    (run / f"policy-{steps}").mkdir()
    for name in (f"policy-{steps}/notes.txt", f"results-{steps}.json"):
        (run / name).write_text("mine")
    with RunStore(run).open_run(plan_training(load_recipe(run / "recipe.yaml", [f"grpo.steps={steps + 1}"]))):
        assert not (run / "policy").exists()
    assert (run / f"policy-{steps}/notes.txt").read_text() == (run / f"results-{steps}.json").read_text() == "mine"
    assert (run / f"results-{steps}-2.json").read_bytes() == (RUN / "results.json").read_bytes()
    assert (run / f"policy-{steps}-2/scorer.safetensors").exists()


@pytest.mark.parametrize("name", ["checkpoint-best", "checkpoint-4.bak"])
def test_a_users_copy_of_a_checkpoint_is_not_deleted(tmp_path, name):
    (tmp_path / name).mkdir()
    with pytest.raises(InputError, match="Move it"):
        newest_step(tmp_path)
    assert (tmp_path / name).exists()


def test_results_are_valid_json_when_a_figure_is_not_finite(tmp_path):
    write_versioned(tmp_path / "measures.json", "measures", {"perplexity": float("inf"), "text": "NaN"})
    assert '"perplexity": null,\n  "text": "NaN"' in (tmp_path / "measures.json").read_text()


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on a file's size")
@pytest.mark.parametrize("save", [lambda tensors, path: path.write_bytes(bytes(10**5)), torch.save, save_file])
def test_a_full_disk_is_named(tmp_path, save):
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
