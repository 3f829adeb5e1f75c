"""The rewards of sentiment_cpu. `review` is the one that is trained on, and the other two are its factors.

Each scores a whole batch, and takes its `options` from the recipe as keywords. Models are loaded once, and the three
rewards share their passes over a batch.
"""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from anchordlm import Task

FLUENT, JUNK = 3.0, 7.0  # the judge's nats per token at which fluency is 1, and at which it is 0
FEWEST_WORDS = 4
Review = tuple[str, str]  # the given opening, and all that follows it


def review(tasks: Sequence[Task], anchors: Any, texts: Sequence[str], classifier: str, judge: str) -> list[float]:
    """Sentiment times fluency, from 0 to 1, so that a continuation needs both."""
    factors = zip(sentiment(tasks, anchors, texts, classifier), fluency(tasks, anchors, texts, judge), strict=True)
    return [as_asked * fluent for as_asked, fluent in factors]


def sentiment(tasks: Sequence[Task], anchors: Any, texts: Sequence[str], classifier: str) -> list[float]:
    """The classifier's probability that the review has the sentiment that the prompt asks for."""
    reviews = tuple(map(_review, tasks, texts))
    probabilities = _label_probabilities(classifier, reviews)
    return [probabilities[review][task.metadata["sentiment"]] for task, review in zip(tasks, reviews, strict=True)]


def fluency(tasks: Sequence[Task], anchors: Any, texts: Sequence[str], judge: str) -> list[float]:
    """How likely the judge finds the continuation. It also likes repeats and punctuation, so those lower the score."""
    reviews = tuple(map(_review, tasks, texts))
    nats = _nats_per_token(judge, reviews)
    likely = [min(1.0, max(0.0, (JUNK - nats[review]) / (JUNK - FLUENT))) for review in reviews]
    return [score * _variety(text) for score, text in zip(likely, texts, strict=True)]


def _variety(text: str) -> float:
    words = re.findall(r"[a-z']+", text.lower())
    return (len(set(words)) / max(len(words), FEWEST_WORDS)) ** 2


def _review(task: Task, text: str) -> Review:
    """The instruction is left out, since it would tell the classifier the answer."""
    assert task.hole is not None
    return task.hole.prefix.partition(": ")[2], text + task.hole.suffix


@cache
def _load(auto_class: Any, name: str) -> tuple[Any, Any]:
    return auto_class.from_pretrained(name, dtype=torch.float32).eval(), AutoTokenizer.from_pretrained(name)


@lru_cache(maxsize=1)
@torch.inference_mode()
def _label_probabilities(classifier: str, reviews: tuple[Review, ...]) -> dict[Review, dict[str, float]]:
    model, tokenizer = _load(AutoModelForSequenceClassification, classifier)
    distinct = list(dict.fromkeys(reviews))
    rows = model(**tokenizer(list(map("".join, distinct)), padding=True, return_tensors="pt")).logits.softmax(-1)
    return {
        review: {label.lower(): row[index] for index, label in model.config.id2label.items()}
        for review, row in zip(distinct, rows.tolist(), strict=True)
    }


@lru_cache(maxsize=1)
@torch.inference_mode()
def _nats_per_token(judge: str, reviews: tuple[Review, ...]) -> dict[Review, float]:
    """Padding is on the right, where a causal model never reads it."""
    model, tokenizer = _load(AutoModelForCausalLM, judge)
    tokens = {review: [tokenizer.encode(part, add_special_tokens=False) for part in review] for review in reviews}
    ids = pad_sequence([torch.tensor(given + written[:-1]) for given, written in tokens.values()], batch_first=True)
    hidden = model.base_model(input_ids=ids).last_hidden_state
    read = [hidden[row, len(given) - 1 :][: len(written)] for row, (given, written) in enumerate(tokens.values())]
    logits = model.get_output_embeddings()(torch.cat(read)).split(list(map(len, read)))
    return {
        review: cross_entropy(rows, torch.tensor(written)).item()
        for (review, (_, written)), rows in zip(tokens.items(), logits, strict=True)
    }
