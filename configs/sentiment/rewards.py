"""The rewards of sentiment_cpu. `review` is the one that is trained on, and the other two are its factors.

Each takes its `options` from the recipe as keywords. Models are loaded once, and a text is scored once.
"""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from anchordlm import Anchor, Task

FLUENT, JUNK = 3.0, 7.0  # the judge's nats per token at which fluency is 1, and at which it is 0
FEWEST_WORDS = 4


def review(task: Task, anchors: Sequence[Anchor], text: str, classifier: str, judge: str) -> float:
    """Sentiment times fluency, from 0 to 1, so that a continuation needs both."""
    return sentiment(task, anchors, text, classifier) * fluency(task, anchors, text, judge)


def sentiment(task: Task, anchors: Sequence[Anchor], text: str, classifier: str) -> float:
    """The classifier's probability that the review has the sentiment that the prompt asks for."""
    opening, ending = _around(task)
    return _label_probabilities(classifier, opening + text + ending)[task.metadata["sentiment"]]


def fluency(task: Task, anchors: Sequence[Anchor], text: str, judge: str) -> float:
    """How likely the judge finds the continuation. It also likes repeats and punctuation, so those lower the score."""
    opening, ending = _around(task)
    likely = (JUNK - _nats_per_token(judge, opening, text + ending)) / (JUNK - FLUENT)
    words = re.findall(r"[a-z']+", text.lower())
    return min(1.0, max(0.0, likely)) * (len(set(words)) / max(len(words), FEWEST_WORDS)) ** 2


def _around(task: Task) -> tuple[str, str]:
    """The review's given text. The instruction is left out, since it would tell the classifier the answer."""
    assert task.hole is not None
    return task.hole.prefix.partition(": ")[2], task.hole.suffix


@cache
def _load(auto_class: Any, name: str) -> tuple[Any, Any]:
    return auto_class.from_pretrained(name, dtype=torch.float32).eval(), AutoTokenizer.from_pretrained(name)


@lru_cache(maxsize=100_000)
@torch.inference_mode()
def _label_probabilities(classifier: str, text: str) -> dict[str, float]:
    model, tokenizer = _load(AutoModelForSequenceClassification, classifier)
    probabilities = model(**tokenizer(text, return_tensors="pt")).logits[0].softmax(-1).tolist()
    return {label.lower(): probabilities[index] for index, label in model.config.id2label.items()}


@lru_cache(maxsize=100_000)
@torch.inference_mode()
def _nats_per_token(judge: str, opening: str, continuation: str) -> float:
    model, tokenizer = _load(AutoModelForCausalLM, judge)
    given, written = tokenizer.encode(opening), tokenizer.encode(continuation, add_special_tokens=False)
    logits = model(input_ids=torch.tensor([given + written[:-1]]), logits_to_keep=len(written)).logits[0]
    return cross_entropy(logits, torch.tensor(written)).item()
