import pytest

from anchordlm import load_policy, load_recipe, train
from anchordlm.training import loop
from anchordlm.workflows import runner

ENV = """
from anchordlm import Splits, Task
def is_even(task, text):
    return len(text) % 2 == 0 or text == "a b c"
def easy():
    tasks = [Task(str(n), f"say {n}", reference="a b c", verifier=is_even) for n in range(12)]
    return Splits(tasks[:4], tasks[4:8], tasks[8:])
"""


@pytest.fixture(scope="module")
def changes(tmp_path_factory):
    (path := tmp_path_factory.mktemp("env") / "easy.py").write_text(ENV)
    training = [
        "finetune.objective=anchored",
        "finetune.labels=rare",
        "finetune.denoiser_layers=1",
        "warm_start.steps=4",
    ]
    turns = ["alongside={rounds: 2, steps: 4}", "grpo.steps=3", "evaluation.arms=[policy]", "decoding.length=6"]
    return [f"env={{name: '{path}:easy'}}", *training, *turns]


def test_rounds_learn_from_successes_and_resume_anywhere(debug_recipe, changes, tmp_path, monkeypatch, jsonl):
    recipe, given, real = load_recipe(debug_recipe, changes), [], runner.finetune
    monkeypatch.setattr(runner, "finetune", lambda *args: given.append(args[-2]) or real(*args))
    results = train(recipe, whole := tmp_path / "whole")
    turns = [(point["round"], point["after"]) for point in results["rounds"]]
    assert turns == [(0, "start"), (1, "policy"), (1, "backbone"), (2, "policy"), (2, "backbone")]
    assert len({point["perplexity"] for point in results["rounds"]}) == 3
    assert load_policy(whole / "policy").backbone == results["rows"][0]["backbone"] == str(whole / "backbone")
    assert load_policy(whole / "rounds/2/policy").backbone == str(whole / "rounds/1/backbone")
    kept = [line for path in whole.glob("rounds/1/checkpoints/successes/*") for line in jsonl(path)]
    assert all(len(line["text"]) % 2 == 0 or line["text"] == "a b c" for line in kept)
    assert {line["task_id"] for line in kept} <= set("0123") and len(kept) < 3 * 8
    assert not given[0] and given[1] and given[2]

    stops = {("stopped", "finetune"), *((number, name) for number in "12" for name in ("grpo", "finetune"))}

    def stop(self, args, state, control, **kwargs):
        if state.global_step == 3 and (place := (self.stage.folder.name, self.stage.name)) in stops:
            stops.remove(place)
            raise KeyboardInterrupt

    monkeypatch.setattr(loop._Recorder, "on_step_end", stop)
    while stops:
        with pytest.raises(KeyboardInterrupt):
            train(recipe, tmp_path / "stopped")
    assert train(recipe, tmp_path / "stopped")["rounds"] == results["rounds"]
    for path in whole.glob("*/*.safetensors"):
        assert path.read_bytes() == (tmp_path / "stopped" / path.relative_to(whole)).read_bytes()


@pytest.mark.parametrize(("off", "turn"), [("alongside.steps=0", "policy"), ("grpo.steps=0", "backbone")])
def test_either_model_can_sit_out(debug_recipe, changes, model_folder, tmp_path, off, turn):
    start = [f"backbone.model={model_folder('bert')}", "finetune.steps=0", "finetune.lora={}"]
    results = train(load_recipe(debug_recipe, [*changes, *start, off]), tmp_path)
    assert [point["after"] for point in results["rounds"]] == ["start", turn, turn]
    assert (tmp_path / "backbone/adapter_config.json").exists() == (turn == "backbone")


def test_a_stream_goes_on_from_round_to_round(debug_recipe, changes, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("".join(f"line {number}\n\n" for number in range(60)))
    first, real = [], runner.finetune
    monkeypatch.setattr(runner, "finetune", lambda *args: first.append(next(iter(args[1]))["ids"]) or real(*args))
    monkeypatch.setattr("anchordlm.training.backbone_sft.SHUFFLED_ROWS", 10)
    more = [f"finetune.data={{train: {tmp_path}/a.txt, stream: true}}", "grpo.steps=0"]
    train(load_recipe(debug_recipe, [*changes, *more]), tmp_path / "run")
    assert len(set(map(tuple, first))) == 3
