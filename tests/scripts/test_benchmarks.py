import re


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


def test_menus_are_profiled(benchmark, debug_recipe, model_folder):
    frozen = f"backbone={{model: {model_folder('modernbert')}}}", "finetune=null", "policy={kind: scorer}"
    header, _, figures = benchmark("menus", debug_recipe, *frozen, "warm_start={}", "--tasks=3").splitlines()[-3:]
    figures = dict(zip(header.strip("| ").split(" | "), figures.strip("| ").split(" | "), strict=True))
    assert float(figures["rows in a pass"]) > 1
    assert 0 < int(figures["of the rest, linear layers"].rstrip("%")) < 100
