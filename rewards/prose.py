"""Two rewards for prose: a causal LM's opinion of it, and BLEU against a task's references."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

from sacrebleu import BLEU

from anchordlm.core.canvas import Anchor
from anchordlm.core.task import Task
from anchordlm.rewards.programs import program

_ARTICLES = ("a", "an", "the")
_WORST = -15.0  # nats a token: less than a uniform guess at any vocabulary would earn
_SENTENCE_BLEU = BLEU(lowercase=True, effective_order=True)


def fluency(
    task: Task, anchors: Sequence[Anchor], text: str, judge: str = "distilbert/distilgpt2", surcharge: float = 4.0
) -> float:
    """Return a frozen causal LM's mean log-probability of the answer's tokens. It doesn't read the prompt.

    Such a model finds lists and repeats easy. So each word that occurs again, bar articles, and each line break or
    punctuation mark before the last costs `surcharge` nats more.
    """
    sentence = _sentence(task, text)
    if not (words := re.findall(r"\w+", sentence.lower())):
        return _WORST
    counted = [word for word in words if word not in _ARTICLES]
    faults = len(counted) - len(set(counted)) + len(re.findall(r"[^\w\s'-]|\n", sentence[:-1]))
    log_prob, tokens = _log_prob(judge, sentence)
    return max(_WORST, (log_prob - surcharge * faults) / tokens)


def bleu(task: Task, anchors: Sequence[Anchor], text: str) -> float | None:
    """Return sacreBLEU's sentence BLEU-4 in lower case, from 0 to 1, or None if the task has no reference."""
    if not (references := task.metadata.get("references") or task.solutions):
        return None
    return min(1.0, _SENTENCE_BLEU.sentence_score(_sentence(task, text), list(references)).score / 100)


def _sentence(task: Task, text: str) -> str:
    """Return the answer, with any closing punctuation that follows its hole and that it lacks."""
    answer = program(task, text).strip()
    closing = task.hole.suffix[:1] if task.hole else ""
    return answer + closing if closing in (".", "!", "?") and not answer.endswith(closing) else answer


@lru_cache(maxsize=2**16)
def _log_prob(judge: str, text: str) -> tuple[float, int]:
    """Return a text's log-probability and its number of tokens. It is read alone, so no other text changes these."""
    import torch  # slow to import, and not needed for BLEU

    model, tokenizer = _load(judge)
    opening = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    ids = [opening, *tokenizer.encode(text, add_special_tokens=False, verbose=False)]
    row = torch.tensor(ids[: getattr(model.config, "max_position_embeddings", None)], device=model.device)
    with torch.inference_mode():
        logits = model(row[None, :-1], use_cache=False).logits[0]
    return -torch.nn.functional.cross_entropy(logits, row[1:], reduction="sum").item(), len(row) - 1


@cache
def _load(judge: str) -> tuple[Any, Any]:
    """Load the judge in float32, since GPT-2's logits are too large for bfloat16 to tell apart."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoModelForCausalLM.from_pretrained(judge, dtype=torch.float32).eval(), AutoTokenizer.from_pretrained(judge)
