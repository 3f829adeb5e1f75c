"""A text's variants, read in one packed row, against a whole forward pass for each."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from anchordlm.causal_lm.variants import TextReader

PREFIX, TEXT = "Add é.\n", "# before\ndef add(a, b):\n\treturn a + b  # naïve\n# after"
SPAN = (9, len(TEXT) - 8)
EDITS = [("+", "-"), ("a + b", "b"), ("a + b", "sum([a, b])"), ("def", "ü"), ("naïve", ""), ("ïve", "ïve!"), ("+", "+")]


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def causal_lm(request, model_folder):
    """Wide weights make a prediction depend on what the token attends to."""
    folder = model_folder(request.param)
    model = AutoModelForCausalLM.from_pretrained(folder).eval().requires_grad_(False)
    for weight in model.parameters():
        weight.mul_(8 if weight.dim() > 1 else 1)
    return model, AutoTokenizer.from_pretrained(folder)


def plain_log_probs(model, ids):
    """Return each token's log-probability, and that of the likeliest token in its place. The first token has none."""
    rows = model(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
    return [0, *rows[range(len(rows)), ids[1:]].tolist()], [0, *rows.amax(-1).tolist()]


def plain_gain(model, ids, change, skipped=0):
    start, end, new = change
    changed, kept = [*ids[skipped:start], *new, *ids[end : end + 5]], ids[skipped : end + 5]
    return sum(plain_log_probs(model, changed)[0]) - sum(plain_log_probs(model, kept)[0])


def test_gains_are_those_of_whole_passes_and_leave_the_cache_as_it_was(causal_lm):
    model, tokenizer = causal_lm
    reader, variants = TextReader(*causal_lm, PREFIX, TEXT, SPAN), [TEXT.replace(*edit) for edit in EDITS]
    changes, end = reader.changes(variants), [tokenizer.eos_token_id]
    for (start, stop, new), variant in zip(changes, variants, strict=True):
        assert [*reader.ids[:start], *new, *reader.ids[stop:]] == [
            *end,
            *tokenizer.encode(PREFIX, add_special_tokens=False),
            *tokenizer.encode(variant[9:-8], add_special_tokens=False),
            *end,
        ]
    expected = [plain_gain(model, reader.ids, change) for change in changes]
    assert min(map(abs, expected[:-1])) > 0.05 and expected[-1] == 0
    assert reader.gains(changes) == pytest.approx(expected, abs=1e-3)
    assert [reader.gains([change])[0] for change in changes] == pytest.approx(expected, abs=1e-3)
    assert reader.gains([]) == reader.changes([]) == []


def test_doubt_and_the_first_tokens_gain_are_the_models_own(causal_lm):
    reader = TextReader(*causal_lm, PREFIX, TEXT, SPAN)
    ((start, _, new),) = changes = reader.changes([TEXT.replace("(", "[")])
    own, best = plain_log_probs(causal_lm[0], reader.ids)
    other = plain_log_probs(causal_lm[0], [*reader.ids[:start], new[0]])[0][-1]
    assert reader.first_token_gain(changes[0]) == pytest.approx(other - own[start], abs=1e-4)
    assert reader.doubt(TEXT.index("("), TEXT.index("(") + 1) == pytest.approx(best[start] - own[start], abs=1e-4)


def test_a_text_longer_than_the_context_is_read_in_windows(causal_lm):
    """The context is 400 tokens, so a window has 300, and each begins 100 after the one before."""
    text = "".join(f"{number % 10}" for number in range(7, 3500, 3))
    reader = TextReader(*causal_lm, "", text, (0, len(text)))
    assert len(reader.ids) == len(text) + 2 == len(reader.doubts)
    places = {5: 0, 290: 0, 300: 100, 777: 500, len(text) - 1: 900}
    changes = reader.changes([f"{text[:at]}xy{text[at + 1 :]}" for at in places])
    expected = [plain_gain(causal_lm[0], reader.ids, *pair) for pair in zip(changes, places.values(), strict=True)]
    assert reader.gains(changes) == pytest.approx(expected, abs=1e-3)
    assert torch.tensor(reader.gains(reader.changes([text[:299] + "x" * 300]))).isfinite().all()


def test_an_empty_text_has_variants_too(causal_lm):
    reader = TextReader(*causal_lm, "", "", (0, 0))
    (change,) = reader.changes(["x = 1"])
    assert reader.gains([change]) == pytest.approx([plain_gain(causal_lm[0], reader.ids, change)], abs=1e-3)
    assert reader.doubt(0, 0) >= 0
