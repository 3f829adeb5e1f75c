"""`none_tuned` and `best_of_n`: no anchor, at the policy's compute, chosen on validation tasks."""

import json
from statistics import fmean

import pytest

from anchordlm import Decoding, compare, denoise, load_comparison, load_env
from anchordlm.core.task import noise_seed
from anchordlm.denoising.masked import MaskedDiffusion
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.utils.digests import derive_seed

ENV = {"train": 3, "validation": 5, "test": 4}
DECODING = {"length": 12, "steps": 4}


@pytest.fixture(scope="module", autouse=True)
def no_report():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("anchordlm.workflows.compare.write_report", lambda folder: None)
        yield


@pytest.fixture(scope="module")
def compared(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("tuned")
    (folder / "mine.py").write_text("def letters(task, anchors, text):\n    return len(set(text))\n")
    settings = {
        "device": "cpu",
        "envs": [{"name": "generated", **ENV}],
        "backbones": [model_folder("modernbert")],
        "arms": ["none_tuned", "best_of_n"],
        "decoding": DECODING,
        "rewards": [{"name": f"{folder}/mine.py:letters"}],
        "probes": None,
    }
    compare(load_comparison(settings), folder / "out")
    return folder / "out"


def rows(folder):
    return {row["arm"]: row for row in json.loads((folder / "results.json").read_text())["rows"]}


def test_the_decoding_is_the_best_on_validation_tasks_and_is_the_one_used(compared, backbone, jsonl):
    splits, chosen = load_env("generated", **ENV), rows(compared)["none_tuned"]["chosen"]

    def texts(tasks, changes):
        return [rollout.text for rollout in denoise(backbone, tasks, Decoding(**DECODING | changes))]

    def reward(changes):
        return fmean(len(set(text)) for text in texts(splits.validation, changes))

    (search,) = (path for path in compared.rglob("*_search.jsonl") if "samples" not in path.read_text())
    tried = [reward(line["decoding"]) for line in jsonl(search)]
    assert reward(chosen) == max(tried) > min(tried)
    records = [record for record in jsonl(compared / "rollouts.jsonl") if record["arm"] == "none_tuned"]
    assert [record["text"] for record in records] == texts(splits.test, chosen)


def test_neither_arm_pins_an_anchor_or_exceeds_the_budget(compared, jsonl):
    for record in jsonl(compared / "rollouts.jsonl"):
        assert not record["anchors"] and record["forward_passes"] <= DECODING["steps"]
    chosen = rows(compared)["best_of_n"]["chosen"]
    assert chosen["samples"] > 1 and chosen["samples"] * chosen["steps"] == DECODING["steps"]


def test_the_likeliest_sample_is_kept_and_bears_the_cost_of_all(backbone):
    task, decoding = load_env("generated", **ENV).test[0], Decoding(length=8, steps=2, temperature=1.0)
    seed = noise_seed(0, task)
    samples = denoise(backbone, [task] * 4, decoding, seed=[derive_seed(seed, n) for n in range(4)], stop_early=True)
    (kept,) = RolloutEngine(backbone, decoding, best_of=4).denoise([task], [[]], [seed])
    assert len({sample.text for sample in samples}) > 1
    assert kept.text == max(samples, key=lambda sample: sample.score).text
    assert kept.flops == sum(sample.flops for sample in samples)
    assert kept.forward_passes == sum(sample.forward_passes for sample in samples)


def test_with_a_policy_the_budget_is_the_policys_compute(finished_run):
    by_arm = rows(finished_run)
    steps = by_arm["none"]["decoding"]["steps"]
    assert by_arm["none_tuned"]["chosen"]["steps"] >= steps * by_arm["policy"]["flops"] / by_arm["none"]["flops"]


def test_a_cell_that_began_with_fewer_candidates_keeps_its_choice(model_folder, tmp_path, monkeypatch, jsonl):
    settings = {
        "envs": [{"name": "generated", **ENV}],
        "backbones": [model_folder("modernbert")],
        "arms": ["none_tuned"],
        "decoding": DECODING,
        "probes": None,
    }
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(MaskedDiffusion, "decodings_to_try", lambda *_: [{"order": "margin"}])
        first = compare(load_comparison(settings), tmp_path)["rows"][1]
    (search,) = tmp_path.rglob("*_search.jsonl")
    cell = search.with_name(search.name.replace("_search", ""))
    cell.write_text(cell.read_text().splitlines(keepends=True)[0])
    assert compare(load_comparison(settings), tmp_path)["rows"][1]["chosen"] == first["chosen"]
    assert len(jsonl(search)) == 2 and len(jsonl(cell)) == ENV["test"]
