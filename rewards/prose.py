"""Two rewards for prose: a causal LM's opinion of it, and BLEU against a task's references."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from sacrebleu import BLEU

from anchordlm.core.canvas import Anchor
from anchordlm.core.task import Task
from anchordlm.rewards.programs import program

_ARTICLES = ("a", "an", "the")
_NO_WORDS = -100.0  # the fluency of an answer without a word
_FAULT = 4.0  # nats
_TOKENS_AT_ONCE = 512
_SENTENCE_BLEU = BLEU(lowercase=True, effective_order=True)


def fluency(
    tasks: Sequence[Task],
    anchors: Any,
    texts: Sequence[str],
    judge: str = "distilbert/distilgpt2",
    token_bonus: float = 3.0,
) -> list[float]:
    """Return each answer's log-probability in nats under a frozen causal LM, adjusted for length and repeats.

    Name it as `anchordlm.rewards.prose:fluency`. The adjustments are our own design. It subtracts 4 nats for each
    repeated word other than an article, and for each line break or punctuation mark inside the sentence. An answer with
    no words gets -100. Short answers still score well, so pair this with `constraints`.

    Args:
        judge: The causal LM. It runs on the CPU and doesn't read the prompt.
        token_bonus: Nats added for each token, so that the shortest answer doesn't always win.
    """
    sentences = list(map(_sentence, tasks, texts))
    worded = [sentence for sentence in dict.fromkeys(sentences) if re.search(r"\w", sentence)]
    scores = {
        sentence: log_prob + token_bonus * tokens - _FAULT * _faults(sentence)
        for sentence, (log_prob, tokens) in _log_probs(judge, worded).items()
    }
    return [scores.get(sentence, _NO_WORDS) for sentence in sentences]


def bleu(task: Task, anchors: Sequence[Anchor], text: str, missing: float | None = None) -> float | None:
    """Return sacreBLEU's sentence BLEU-4 in lower case, from 0 to 1.

    Name it as `anchordlm.rewards.prose:bleu`. It compares with `metadata["references"]`, or else the task's right
    answers.

    Args:
        missing: The value for a task with no reference.
    """
    if not (references := task.metadata.get("references") or task.solutions):
        return missing
    return min(1.0, _SENTENCE_BLEU.sentence_score(_sentence(task, text), list(references)).score / 100)


def _sentence(task: Task, text: str) -> str:
    """Return the answer, with any closing punctuation that follows its hole and that it lacks."""
    answer = program(task, text).strip()
    closing = task.hole.suffix[:1] if task.hole else ""
    return answer + closing if closing in (".", "!", "?") and not answer.endswith(closing) else answer


def _faults(sentence: str) -> int:
    """Count repeated words and inner punctuation, since a causal LM finds repeats and lists too easy."""
    words = [word for word in re.findall(r"\w+", sentence.lower()) if word not in _ARTICLES]
    return len(words) - len(set(words)) + len(re.findall(r"[^\w\s'-]|\n", sentence[:-1]))


def _log_probs(judge: str, texts: Sequence[str]) -> dict[str, tuple[float, int]]:
    """Return each text's log-probability and its number of tokens, as far as the judge's context holds it."""
    import torch  # slow to import, and not needed for BLEU

    model, tokenizer = _load(judge)
    opening = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    room = getattr(model.config, "max_position_embeddings", None)
    ids = {text: [opening, *tokenizer.encode(text, add_special_tokens=False, verbose=False)][:room] for text in texts}
    waiting, scores = sorted(ids, key=lambda text: -len(ids[text])), {}
    while waiting:
        size = max(1, _TOKENS_AT_ONCE // len(ids[waiting[0]]))
        batch, waiting = {text: torch.tensor(ids[text]) for text in waiting[:size]}, waiting[size:]
        with torch.inference_mode():
            rows = torch.nn.utils.rnn.pad_sequence(list(batch.values()), batch_first=True)
            for (text, own), logits in zip(batch.items(), model(rows[:, :-1], use_cache=False).logits, strict=True):
                loss = torch.nn.functional.cross_entropy(logits[: len(own) - 1].float(), own[1:], reduction="sum")
                scores[text] = -loss.item(), len(own) - 1
    return scores


@cache
def _load(judge: str) -> tuple[Any, Any]:
    """Load the judge on the CPU, in bfloat16 where that is faster.

    GPT-2's logits lie near -100, too far out for bfloat16. Centring the head's rows mends that, and changes no
    probability.
    """
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from anchordlm.utils.devices import pick_dtype

    model: Any = AutoModelForCausalLM.from_pretrained(judge, dtype=torch.float32).eval()
    if model.config.model_type == "gpt2":
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight - model.lm_head.weight.mean(0))
    return model.to(pick_dtype(model.device, "auto", model.config)), AutoTokenizer.from_pretrained(judge)
