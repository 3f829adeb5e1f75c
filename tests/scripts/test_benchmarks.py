import re
from pathlib import Path

LLADA = Path(__file__).parents[1] / "conformance/llada"


def test_jobs_take_turns_and_their_medians_are_compared_with_the_first(script, capsys):
    common, clock = script("benchmarks.common"), iter([1, 4, 9, 6, 2, 5]).__next__
    common.print_times("title", common.take_turns({"a": clock, "b": clock}, 3))
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[-2:] == ["a 2.000 s 1.00x (1.000 to 9.000)", "b 5.000 s 2.50x (4.000 to 6.000)"]


def test_the_sampler_is_timed_at_a_tiny_shape(benchmark, script, monkeypatch):
    sampler = script("benchmarks.sampler")
    monkeypatch.setattr(sampler, "LONG", sampler.LONG._replace(length=64, steps=4))
    timed = re.findall(r"(?m)^  (.*?) +[\d.]+ s ", benchmark("sampler", "tiny", "--rounds=1", "--device=cpu"))
    assert {"trunk", "ours, temperature 1", "ours, dual cache", "10 times the batch", "10 times the tasks"} <= {*timed}


def test_the_replies_of_groups_end_at_two_fifths_of_the_canvas(benchmark):
    assert "A reply has 102 tokens" in benchmark("groups", "tiny", "--rounds=1", "--device=cpu")


def test_both_losses_of_finetuning_are_timed(benchmark, debug_recipe):
    assert "anchored / plain" in benchmark("finetune", debug_recipe)


def test_a_gpu_recipes_steps_are_timed_at_a_tiny_shape(benchmark, model_folder):
    changes = [f"backbone.model={LLADA}", f"policy.model={model_folder('llama')}", "device=cpu"]
    changes += ["env={name: generated, train: 2, test: 2}", "decoding={length: 8, steps: 2}"]
    changes += ["grpo={batch_size: 2, group_size: 2, accumulation: 1, steps: 2}", "policy.max_tokens=2"]
    changes += ["warm_start.batch_size=2", "warm_start.accumulation=1"]
    output = benchmark("recipe", "llada15_writer", *changes)
    assert re.search(r"a later step: [\d.]+ s \(propose .*\n  estimated memory", output)
