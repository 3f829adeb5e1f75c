import json
import random
from itertools import product

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from anchordlm import Anchor, Hole, Task, load_policy, load_recipe, train
from anchordlm.causal_lm.local import has_full_attention
from anchordlm.core.anchor_settings import AnchorLimits
from anchordlm.policy.guesses import beam_search, pin_best_guesses, read_guess, surprising_spans, write_guess
from anchordlm.policy.kinds import Guesser, _allowed

GUESSER = Guesser(AnchorLimits())
HOLES = [Hole("def add(a, b):", " a", 2), Hole("for x", " in xs: while n > 0", 1), Hole("a +", "", 3)]


def guessed(folder, codec, holes, width):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder, initializer_range=0.3)).eval()
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    prompts = [tokenizer.encode(GUESSER.prompt(hole, 0)) for hole in holes]

    @torch.no_grad()
    def next_token(prompt, written):
        return model(torch.tensor([prompt + written])).logits[0, -1].log_softmax(-1)

    return beam_search(model, tokenizer, codec, holes, prompts, width), tokenizer, prompts, next_token


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_search_equals_a_plain_beam_search_with_no_cache(model_folder, backbone, kind, monkeypatch):
    monkeypatch.setattr("anchordlm.policy.guesses._MARGIN", 1e9)
    found, tokenizer, prompts, next_token = guessed(model_folder(kind), backbone.codec, HOLES, 3)
    for hole, prompt, ours in zip(HOLES, prompts, found, strict=True):
        beams, expected = [(0.0, [])], {}
        for _ in range(2 * hole.length + 8):
            longer = []
            for score, written in beams:
                size, chances = (
                    len(backbone.codec.encode(text := tokenizer.decode(written))),
                    next_token(prompt, written),
                )
                if size == hole.length:
                    expected[text] = max(expected.get(text, -1e9), score + chances[tokenizer.eos_token_id].item())
                chances[tokenizer.all_special_ids] = -1e9
                if size <= hole.length:
                    longer += [(score + each, [*written, token]) for token, each in enumerate(chances.tolist())]
            beams = sorted(longer)[-3:]
        assert ours.scores == pytest.approx(expected, abs=1e-3)
    assert sum(len(each.scores) for each in found) >= 3


@pytest.mark.parametrize("prefix", ["if x:\n", "x = ", "f(", "", "a\r\n\t"])
def test_a_guess_reads_back_as_it_was_written(prefix):
    hole = Hole(prefix, "\n")
    assert read_guess(hole, written := write_guess(hole, "  y")) == "  y"
    assert (GUESSER.prompt(hole, 3) + written).endswith(f"{prefix}  y")
    assert read_guess(hole, written + "\nz") == "  y" != read_guess(Hole(prefix, ")"), written + "\nz")
    assert read_guess(Hole("if x:\n", ""), " y") is None


def test_a_guess_survives_a_dropped_space_and_a_windows_line_end():
    assert read_guess(Hole("x = ", ")"), "y") == read_guess(Hole("if x:\r\n", "\r\n"), "\r\ny\r\nz") == "y"


def test_only_models_with_plain_attention_guess():
    kinds = ("llama", "gpt2", "qwen3", "gemma3_text", "mistral", "mamba", "bloom")
    assert [kind for kind in kinds if has_full_attention(AutoConfig.for_model(kind))] == ["llama", "gpt2", "qwen3"]


def test_the_span_holds_the_most_surprise_that_any_window_does(backbone):
    rng, ids = random.Random(0), backbone.codec.encode("z.q,j;k!w")
    for limit, _ in product([1, 3, 20], range(20)):
        surprise = [rng.random() * (rng.random() < 0.3) for _ in ids]
        spans = surprising_spans(ids, torch.tensor(surprise), backbone.codec, AnchorLimits(max_tokens=limit))
        held = [value for span in spans for value in surprise[span.position :][: len(span.text)]]
        assert sum(held) == pytest.approx(max(sum(surprise[start : start + limit]) for start in range(len(ids))))
        assert not held or (held[0] and held[-1] and len(held) <= limit)
    two = AnchorLimits(max_anchors=2, max_tokens=2)
    spans = surprising_spans(ids, torch.tensor([1, 0, 0, 5, 4, 3, 0, 0, 2]), backbone.codec, two)
    assert spans == (Anchor(",j", 3), Anchor(";", 5))


def test_both_models_rank_the_guesses_and_one_of_another_length_is_invalid(backbone):
    hole, codec = Hole("a +", " b", 1), backbone.codec
    canvas = codec.canvas(hole, 0)
    logits = backbone.logits([[*canvas.before, codec.mask_id, *canvas.after]])[0, len(canvas.before)]
    lead = (logits[codec.encode("z")] - logits[codec.encode("q")]).item() / 2
    guesses = [{"z": 0, "q": lead - 0.01, "zzz": 99}, {"z": 0, "q": lead + 0.01}, {"zzz": 0}, {}]
    proposals = pin_best_guesses(backbone, [hole] * 4, guesses, AnchorLimits())
    assert [each.anchors for each in proposals] == [(Anchor("z", 0),), (Anchor("q", 0),), (), ()]
    assert [(each.invalid, each.passes) for each in proposals] == [(None, 1)] * 2 + [("wrong_length", 0)] * 2


def test_guesses_that_meet_the_constraints_go_first():
    task = Task("t", "", hole=Hole("x = ", "\n"), constraints="use call abs")
    assert _allowed(task, {"-y": 0, "abs(y)": -9}) == {"abs(y)": -9}
    assert _allowed(task, {"-y": 0}) == {"-y": 0}


def test_a_policy_learns_to_guess_what_a_random_backbone_cannot(model_folder, debug_recipe, tmp_path, jsonl):
    tasks = [
        {
            "task_id": n,
            "prompt": f"Case {n}.",
            "tests": ["assert f(3) == 81"],
            "reference": "def f(x):\n    return x**4",
        }
        for n in range(12)
    ]
    (tmp_path / "tasks.json").write_text(json.dumps(tasks))
    changes = [
        "env=null",
        f"env={{name: infill, source: code, data: '{tmp_path}/tasks.json'}}",
        f"backbone.model={model_folder('modernbert')}",
        "finetune=null",
        "decoding={temperature: 0, snap: 0}",
        "policy.max_tokens=12",
        "warm_start={steps: 40, batch_size: 4, learning_rate: 0.02}",
        "grpo={steps: 2, batch_size: 8}",
        "evaluation.arms=[policy, shuffled, guess_alone]",
    ]
    rows = train(load_recipe(debug_recipe, changes), tmp_path / "run")["rows"]
    assert [(row["success_rate"], row["anchored_rate"]) for row in rows] == [(0, 0), (1, 1), (1, 1), (1, 0)]
    assert load_policy(tmp_path / "run/policy").card.guesses == 8
    assert any(row.get("success_rate") for row in jsonl(tmp_path / "run/metrics.jsonl"))
    for record in jsonl(tmp_path / "run/rollouts.jsonl")[:6]:
        assert record["forward_passes"] == max(record["set_at"]) + (record["arm"] != "none")
