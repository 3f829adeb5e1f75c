import json
import logging
import re
import runpy
import shutil
import sys
import tomllib
from functools import partialmethod
from itertools import combinations
from math import comb, log
from pathlib import Path
from pkgutil import resolve_name

import datasets
import huggingface_hub
import pytest
import torch
import yaml

pytest.importorskip("lm_eval")

from lm_eval.api import registry
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.tasks import TaskManager

from anchordlm import Decoding, InputError, denoise, load_backbone
from anchordlm.denoising.masked_sampler import MaskedSampler
from anchordlm.harness import inputs
from anchordlm.harness.inputs import Layout
from anchordlm.harness.model import HarnessModel

TESTS = Path(__file__).parents[1]
V1, CONFORMANCE = TESTS / "stored" / "v1", TESTS / "conformance"
USER = {"role": "user", "content": "for x in"}


def build(pretrained=None, **model_args):
    """As the command does, with its flags' defaults."""
    named = {"pretrained": str(pretrained)} if pretrained else {}
    flags = {"batch_size": 1, "max_batch_size": None, "device": "cuda:0"}
    return registry.get_model("anchordlm").create_from_arg_obj({"device": "cpu", **named, **model_args}, flags)


def with_template(family, folder):
    """A copy of the family's tiny checkpoint whose chat template has roles and special tokens."""
    shutil.copytree(CONFORMANCE / family, folder / family)
    turn = "{{ message.role }}: {{ message.content }}{{ eos_token }}"
    opener = "{% if add_generation_prompt %}assistant:{% endif %}"
    (folder / family / "chat_template.jinja").write_text(
        "{% for message in messages %}" + turn + "{% endfor %}" + opener
    )
    return folder / family


def ask(model, kind, *arguments):
    return getattr(model, kind)([Instance(kind, {}, each, 0) for each in arguments])


def by_enumeration(backbone, before, ids, after):
    """The bound over every mask, from full logits, and the standard deviation of one draw."""
    clean, size, outcomes = torch.tensor([*before, *ids, *after]), len(ids), []
    for count in range(1, size + 1):
        for hidden in map(list, combinations(range(len(before), len(before) + size), count)):
            noisy = clean.index_fill(0, torch.tensor(hidden), backbone.codec.mask_id)
            log_probs = backbone.logits(noisy[None])[0].log_softmax(-1)[hidden, clean[hidden]]
            outcomes.append((1 / size / comb(size, count), size * log_probs.mean().item()))
    mean = sum(chance * value for chance, value in outcomes)
    return mean, sum(chance * (value - mean) ** 2 for chance, value in outcomes) ** 0.5


@pytest.fixture
def command(monkeypatch, tmp_path):
    """Runs `python -m anchordlm.harness` in this process, offline, and without indexing the harness's own tasks."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(TaskManager, "__init__", partialmethod(TaskManager.__init__, include_defaults=False))
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # the harness sets it, and this restores it
    for logger in (logging.getLogger(), logging.getLogger("lm_eval")):  # likewise
        monkeypatch.setattr(logger, "handlers", list(logger.handlers))
        monkeypatch.setattr(logger, "level", logger.level)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["anchordlm.harness", *map(str, arguments)])
        runpy.run_module("anchordlm.harness", run_name="__main__")

    return run


def test_the_command_registers_the_model_first_and_prints_a_mistake_as_one_line(command, monkeypatch, capsys):
    registered = []

    def evaluate():
        raise InputError(f"Registered: {registered}.")

    monkeypatch.delitem(sys.modules, "anchordlm.harness.model")
    monkeypatch.delattr("anchordlm.harness.model")
    monkeypatch.setattr(registry, "register_model", lambda name: registered.append(name) or (lambda model: model))
    monkeypatch.setattr("lm_eval.__main__.cli_evaluate", evaluate)
    with pytest.raises(SystemExit, match="2"):
        command()
    assert capsys.readouterr().err == "Error: Registered: ['anchordlm'].\n"


def test_the_command_runs_local_tasks_of_each_kind_with_a_policy(tmp_path, jsonl, command):
    recorded = [each for each in jsonl(V1 / "rollouts.jsonl") if each["arm"] == "policy"]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(each) + "\n" for each in recorded))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "data.jsonl")}},
        "test_split": "test",
        "doc_to_text": "prompt",
    }
    tasks = {
        "own_generate": {
            "output_type": "generate_until",
            "doc_to_target": "text",
            "generation_kwargs": {"until": ["never"], "do_sample": False},
            "metric_list": [{"metric": "exact_match"}],
        },
        "own_choice": {"output_type": "multiple_choice", "doc_to_choice": ["f f", "zq"], "doc_to_target": 0},
        "own_rolling": {"output_type": "loglikelihood_rolling", "doc_to_target": "prompt"},
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, **shared, **task}))
    command(
        *("--model", "anchordlm", "--model_args", f"policy={V1 / 'policy'},draws=8"),
        *("--batch_size", "auto", "--device", "cpu"),
        *("--include_path", tmp_path, "--tasks", ",".join(tasks), "--apply_chat_template"),
        *("--log_samples", "--output_path", tmp_path / "out"),
    )
    report = json.loads(next(tmp_path.rglob("results_*.json")).read_text())
    assert all(each["anchors"] for each in recorded)
    assert report["results"]["own_generate"]["exact_match,none"] == 1  # the very texts that its training run recorded
    assert report["config"]["anchordlm"]["decodings"][0]["steps"] == 4

    alone = build(V1 / "backbone", draws=8)
    sample = jsonl(next(tmp_path.rglob("samples_own_choice_*")))[0]
    direct = ask(alone, "loglikelihood", *(tuple(each.values()) for each in sample["arguments"].values()))
    assert [float(each[0]) for each in sample["filtered_resps"]] == pytest.approx([each[0] for each in direct], 1e-4)
    assert report["results"]["own_choice"]["acc,none"] == 1  # this backbone writes little but " f"
    prompts = [each["prompt"] for each in recorded]
    nats = -sum(ask(alone, "loglikelihood_rolling", *zip(prompts)))
    bits = nats / sum(map(len, prompts)) / log(2)
    assert report["results"]["own_rolling"]["bits_per_byte,none"] == pytest.approx(bits, 1e-4)


def test_the_entry_point_names_the_registered_class():
    points = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]["entry-points"]["lm_eval.models"]
    assert resolve_name(points["anchordlm"]) is registry.get_model("anchordlm") is HarnessModel
    assert "hf" in registry.model_registry  # registering ours first must not hide the harness's own


@pytest.mark.parametrize("kind", ["modernbert", "llada", "dream"])
def test_likelihood_agrees_with_every_mask_enumerated(kind, model_folder):
    folder = model_folder(kind) if kind == "modernbert" else CONFORMANCE / kind
    model = build(folder, draws=1000, chat=False, dtype="float32")
    backbone = model.backbone
    canvas, ids = backbone.codec.canvas("def add", 1), backbone.codec.encode("(a,b")
    assert 3 <= len(ids) <= 4
    (several, _), (one, _), empty = ask(model, "loglikelihood", ("def add", "(a,b"), ("def add", "("), ("def add", ""))
    exact, spread = by_enumeration(backbone, canvas.before, ids, canvas.after)
    assert abs(several - exact) < 4 * spread / 1000**0.5 < 0.05 * -exact
    assert one == pytest.approx(by_enumeration(backbone, canvas.before, ids[:1], canvas.after)[0], rel=1e-4)
    assert empty == (0.0, True)

    bare = backbone.codec.canvas("", 1)
    exact, spread = by_enumeration(backbone, bare.before, ids, bare.after)
    whole, nothing = ask(model, "loglikelihood_rolling", ("(a,b",), ("",))
    assert abs(whole - exact) < 4 * spread / 1000**0.5
    assert nothing == 0


def test_only_what_greedy_denoising_writes_is_greedy():
    model = build(V1 / "backbone", draws=2, temperature=5.0, chat=False)
    (rollout,) = denoise(model.backbone, ["sum of"], Decoding(length=3))
    found = ask(model, "loglikelihood", ("sum of", rollout.text), ("sum of", ""), ("sum of", rollout.text + " sum"))
    assert [greedy for _, greedy in found] == [True, True, False]


def test_a_token_that_spans_the_boundary_is_scored(backbone):
    layout, encode = Layout(backbone.codec, None), backbone.codec.encode
    space, word = encode(" return")
    assert layout.continuation("a ret", "urn") == (backbone.codec.canvas("a ", 1), (word,))
    for pair in [("a", " return"), ("a ", "return")]:
        assert layout.continuation(*pair) == (backbone.codec.canvas("a", 2), (space, word))


@pytest.mark.parametrize("kind", ["masked LM", "llada", "dream"])
def test_long_texts_fit_and_each_token_of_a_document_is_scored_once(kind, backbone, conformance):
    codec = (backbone if kind == "masked LM" else conformance(kind)).codec
    layout, text = Layout(codec, 12, truncate=True), "def add(a, b):\n    return a + b; for x in xs: while n > 0"
    ids, windows = codec.encode(text), layout.document(text)
    assert [token for window in windows for token in window.ids] == ids
    assert len(windows) > 1
    assert {window.canvas.size for window in windows} == {12}
    assert all(window.canvas.before for window in windows) or not codec.shift
    cut = layout.response(text, 5)
    assert (cut.size, list(cut.before[-4:])) == (12, ids[-4:])
    assert kind != "masked LM" or (cut.before[0], cut.after) == (3, (1,))


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("family", ["llada", "dream", "llada2"])
def test_generation_is_the_samplers_with_a_template_only_when_asked(family, chat, tmp_path):
    folder = with_template(family, tmp_path)
    model, reference = build(folder, steps=4), load_backbone(folder, "cpu", "auto", chat=chat)
    (rollout,) = denoise(reference, [USER["content"]], Decoding(length=12, steps=4))
    context, text = model.apply_chat_template([USER]) if chat else USER["content"], rollout.text
    stops = ["", text[-3:], text[2:4]]
    found = ask(model, "generate_until", *((context, {"max_gen_toks": 12, "until": each}) for each in ([], stops)))
    assert len(text) > 4
    assert found == [text, re.split("|".join(map(re.escape, stops[1:])), text)[0]]


def test_a_chat_keeps_its_turns_and_a_begun_answer(tmp_path):
    model = build(with_template("llada", tmp_path))
    codec = model.backbone.codec
    layout, ids = Layout(codec, None), tuple(codec.encode("xs"))
    assert layout.continuation(model.apply_chat_template([USER]), "xs") == (codec.canvas("for x in", len(ids)), ids)
    turns = [USER, {"role": "assistant", "content": "xs"}, USER, {"role": "assistant", "content": "while"}]
    text = model.tokenizer.decode(layout.response(model.apply_chat_template(turns, False), 4).before)
    assert text.count("for x in") == 2
    assert text.endswith("while")


def test_a_policy_reads_the_users_last_words_and_steers_plain_prompts_too(monkeypatch):
    model, prompt, read = build(policy=str(V1 / "policy")), "f: sum of numbers below 8, each plus 4", []
    propose = model.policy.proposals
    monkeypatch.setattr(model.policy, "proposals", lambda *args, **more: read.extend(args[1]) or propose(*args, **more))
    chat = model.apply_chat_template([USER, {"role": "assistant", "content": "xs"}, {**USER, "content": prompt}])
    texts = ask(model, "generate_until", (chat, {}), (prompt, {}))
    (anchor,) = propose(model.backbone, [prompt])[0].anchors
    assert read == [prompt, prompt]
    assert all(anchor.text in text for text in texts)
    assert anchor.text not in ask(build(V1 / "backbone", steps=4), "generate_until", (prompt, {}))[0]


def test_tries_are_no_part_of_the_caches_key_where_nothing_reads_them(monkeypatch):
    digested = []
    monkeypatch.setattr(inputs, "digest", digested.append)
    for model_args in ({}, {"tries": 1}):
        build(policy=str(V1 / "policy"), **model_args)._args.identity()
    assert digested[0] == digested[1] and len(digested[0]) == 6 and "tries" not in repr(digested[0][2])


def test_model_args_win_over_the_task_and_the_task_over_the_policy():
    def used(kwargs, **model_args):
        decoding, _ = build(policy=str(V1 / "policy"), **model_args)._args.generation(kwargs)
        return decoding.length, decoding.steps, decoding.temperature

    assert used({}) == (44, 4, 0)
    assert used({"max_new_tokens": 9, "steps": 3, "temperature": 0.7, "do_sample": False}) == (9, 3, 0)
    assert used({"do_sample": True, "num_beams": 1, "repetition_penalty": None}) == (44, 4, 1)
    assert used({"top_k": 20}) == (44, 4, 0)
    for unknown in ({"num_beams": 2}, {"repetition_penalty": 1.1}, {"do_sample": True, "top_k": 20}):
        with pytest.raises(InputError, match="the sampler has no such setting"):
            used(unknown)
    assert used({"max_gen_toks": 9, "do_sample": False}, length=20, temperature=0.5) == (20, 4, 0.5)


def test_a_task_that_changes_the_policys_canvas_is_warned_of(caplog):
    inputs.warning_once.cache_clear()
    build(policy=str(V1 / "policy"), length=30)._args.generation({"max_gen_toks": 256})
    build(V1 / "backbone")._args.generation({"max_gen_toks": 256})
    arguments = build(policy=str(V1 / "policy"))._args
    arguments.generation({})
    assert "canvas" not in caplog.text
    arguments.generation({"max_gen_toks": 256})
    assert "add length=44 to model_args" in caplog.text


def test_repeats_differ_and_follow_the_seed_whatever_the_batch(model_folder):
    def samples(seed, batch_size):
        torch.manual_seed(seed)
        model = build(model_folder("modernbert"), batch_size=batch_size, steps=2, suppress_end="ban")
        return ask(model, "generate_until", *[("a", {"max_gen_toks": 8, "do_sample": True, "temperature": 2.0})] * 3)

    first = samples(1, "auto")
    assert len(set(first)) == 3
    assert first == samples(1, "2") != samples(2, "auto")


def test_a_stopped_run_keeps_its_finished_batches_in_the_cache(tmp_path, monkeypatch):
    model = CachingLM(build(V1 / "backbone", length=4), str(tmp_path / "cache.db"))
    run, batches = MaskedSampler._results, []

    def stop_at_second(self):
        batches.append(self)
        if len(batches) == 2:
            raise KeyboardInterrupt
        return run(self)

    monkeypatch.setattr(MaskedSampler, "_results", stop_at_second)
    with pytest.raises(KeyboardInterrupt):
        ask(model, "generate_until", ("a", {}), ("b", {}))
    assert len(ask(model, "generate_until", ("a", {}), ("b", {}))) == 2
    assert len(batches) == 3


def test_a_cache_serves_only_the_model_that_filled_it(tmp_path):
    path = str(tmp_path / "cache.db")
    texts = ask(CachingLM(build(V1 / "backbone", length=4), path), "generate_until", ("a", {}))
    assert ask(CachingLM(build(V1 / "backbone", length=4, batch_size=2), path), "generate_until", ("a", {})) == texts
    for other in (
        build(V1 / "backbone", length=5),
        build(policy=str(V1), length=4),
        build(CONFORMANCE / "llada", length=4),
    ):
        with pytest.raises(InputError, match="other weights or model_args"):
            CachingLM(other, path)


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize(("kind", "second"), [("generate_until", {"max_gen_toks": 4}), ("loglikelihood", " xs")])
def test_a_prompt_loses_its_start_only_on_request(tmp_path, kind, second, chat):
    folder, long = with_template("llada", tmp_path), "for x in " * 30
    model = build(folder, max_length=16, draws=2)
    context = model.apply_chat_template([USER | {"content": long}]) if chat else long
    with pytest.raises(InputError, match=r"don't fit in a row of 16.*truncate=true"):
        ask(model, kind, (context, second))
    assert "engine" not in vars(model)
    assert len(ask(build(folder, max_length=16, draws=2, truncate=True), kind, (context, second))) == 1


def test_a_template_that_drops_the_system_prompt_is_refused(tmp_path, no_weights):
    folder = with_template("llada", tmp_path)
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    model = build(folder)
    chat = model.apply_chat_template([{"role": "system", "content": "Be brief."}, USER])
    with pytest.raises(InputError, match="leaves out the system prompt"):
        ask(model, "generate_until", (chat, {"max_gen_toks": 4}))


@pytest.mark.parametrize(
    ("model_args", "message"),
    [
        ({"pretrained": None}, "pretrained=NAME"),
        ({"pretrained": "./nowhere"}, "no folder"),
        ({"gen_length": 8}, "Did you mean 'length'"),
        ({"policy": str(V1 / "backbone" / "nowhere")}, "holds no policy"),
        ({"steps": "many"}, "steps: should be a valid integer"),
        ({"draws": 0}, "draws: should be greater than 0"),
        ({"dtype": "half"}, "bfloat16"),
        ({"device": "gpu"}, "Use cpu, cuda"),
        ({"batch_size": "big"}, "batch_size: should be"),
        ({"max_length": 10**6}, "context of"),
        ({"cache": "prefix"}, "has no cache"),
        ({"compile": True}, "Turn them off"),
        ({"length": 8, "block": 2, "steps": 2}, "Raise steps"),
    ],
)
def test_bad_model_args_are_refused_before_weights_load(model_args, message, model_folder, request):
    folder = model_folder("modernbert")
    request.getfixturevalue("no_weights")
    with pytest.raises(InputError, match=message):
        build(**{"pretrained": folder} | model_args)


def test_requests_that_cant_be_met_are_refused_before_weights_load(no_weights):
    with pytest.raises(InputError, match="attends in blocks"):
        ask(build(CONFORMANCE / "llada2"), "loglikelihood", ("a", "b"))
    with pytest.raises(InputError, match="Lower length"):
        ask(build(CONFORMANCE / "llada"), "generate_until", ("a", {"max_gen_toks": 512}))
    with pytest.raises(InputError, match="Leave out --apply_chat_template"):
        build(CONFORMANCE / "llada", chat=False).apply_chat_template([USER])
