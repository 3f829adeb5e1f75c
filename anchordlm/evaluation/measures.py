"""Measure a backbone by itself on held-out data. measures.json holds these figures.

- `perplexity`: an upper bound, estimated from random masks. Compare it only between models with the same tokenizer.
  Block models and DiffusionGemma have none.
- `perplexity_error`: its standard error over masks. Use it to compare backbones on the same rows.
- `perplexity_interval`: its 95% interval over rows and masks. It is null with fewer than 10 rows.
- `syntax_rate`, `success_rate`, `pass_at_k`: the results on the env's tasks with no anchor. `passes` counts each task's
  passing samples.
- `ar_ness`: how close the order of denoising is to left to right, as in DiffuCoder.
- `answer_entropy`: the token entropy of the backbone's answers, given for Python holes that have no tests. Read it
  beside `syntax_rate`, since repetition is often valid syntax.
- `generative_perplexity`: the perplexity of unconditional samples under the causal LM `measures.judge`.
- `entropy`: the mean entropy of each sample's token frequencies, in nats. Repetition lowers it.
- `mauve`: the MAUVE similarity of the samples to held-out text.

The last three follow ADLM. A name that begins with `real_` is the same measure on the held-out text.
"""

import heapq
import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from itertools import accumulate, islice
from operator import itemgetter
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import entr
from torch.nn.functional import cross_entropy

from anchordlm.backbones.backbone import Backbone, logits_at
from anchordlm.backbones.cost import LOGITS_AT_ONCE
from anchordlm.causal_lm.local import describe_causal_lm, load_causal_lm
from anchordlm.core.canvas import Hole
from anchordlm.core.decoding import Decoding
from anchordlm.core.task import Splits, Task
from anchordlm.denoising import diffusion_of
from anchordlm.denoising.diffusion import TrainingRow
from anchordlm.denoising.masked import MaskedDiffusion
from anchordlm.evaluation.metrics import ar_ness, mean_ar_ness, pass_at_k
from anchordlm.evaluation.settings import Measures
from anchordlm.evaluation.statistics import estimate_limits, interval
from anchordlm.evaluation.tasks import EvalSplit, sample
from anchordlm.rewards import syntax
from anchordlm.rewards.execution import require_sandbox
from anchordlm.rewards.grader import Grade
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.training.rows import TrainingRows, fitting, solutions, unlabelled
from anchordlm.utils import distributed
from anchordlm.utils.digests import derive_seed, digest
from anchordlm.utils.errors import InputError

_ROWS_READ_PER_ROW = 20  # the measured rows of a corpus are a sample of this many times as many
_BATCH_TOKENS = 2**12


class Measurer:
    """Measures a backbone. Creating one checks the settings and reads the held-out data, but loads no weights."""

    def __init__(
        self, settings: Measures, held_out: EvalSplit, rows: TrainingRows, splits: Splits, decoding: Decoding, seed: int
    ) -> None:
        split, maker, count = held_out.split, replace(rows.maker, labeller=unlabelled), settings.rows
        self.settings, self.split, self.seed = settings, split, seed
        tasks: Sequence[Task] = getattr(splits, split)
        if rows.corpus:
            candidates = islice(maker.from_documents(rows.corpus.documents(split)), _ROWS_READ_PER_ROW * count)
            self.rows = heapq.nsmallest(count, fitting(candidates, split), key=lambda row: derive_seed(row["ids"]))
        else:
            self.rows = list(fitting(maker.from_tasks(solutions(sample(tasks, count), first_only=True)), split))
        judged = [task for task in tasks if task.has_verdict] or [
            task for task in tasks if task.is_python and task.hole
        ]
        self.tasks = sample(judged, held_out.tasks) if settings.samples else []
        if not self.rows and not self.tasks:
            fix = f"Name some in finetune.data.{split}" if rows.corpus else "Add some to the env"
            raise InputError(f"There is no {split} data to measure on. {fix}, or set measures=null.")
        require_sandbox(self.tasks)
        if settings.samples > 1 and self.tasks and not diffusion_of(maker.codec).is_random(decoding):
            raise InputError(
                "measures.samples is above 1, but every sample would be the same. Set decoding.temperature."
            )
        if settings.texts:
            self._check_texts(decoding)

    def _check_texts(self, decoding: Decoding) -> None:
        if not decoding.temperature:
            raise InputError("measures.texts draws unconditional samples. Set decoding.temperature, usually to 1.")
        if len(self.rows) < self.settings.texts:
            raise InputError(
                f"measures.texts is {self.settings.texts}, and each is paired with a held-out row, but there are "
                f"{len(self.rows)}. Lower it, or raise measures.rows."
            )
        if self.settings.mauve and not find_spec("mauve"):
            raise InputError("measures.mauve needs mauve-text. Install anchordlm's extra `mauve`.")
        describe_causal_lm(self.settings.judge, "judge")

    def run(self, engine: RolloutEngine) -> dict[str, Any]:
        """Return what measures.json holds."""
        backbone = engine.backbone
        measures: dict[str, Any] = {
            "backbone": backbone.name,
            "split": self.split,
            "seed": self.seed,
            "decoding": engine.decoding.model_dump(),
            "parameters": backbone.model.num_parameters(),
        }
        if self.rows and diffusion_of(backbone.codec).has_likelihood_bound:
            measures |= perplexity_bound(backbone, self.rows, self.settings.draws)
        if self.tasks:
            measures |= self.answers(engine)
        if self.settings.texts:
            measures |= self._texts(engine)
        return measures

    def answers(self, engine: RolloutEngine) -> dict[str, Any]:
        """Sample answers to the tasks, and measure them.

        Python with no tests is measured by its syntax, and also by its entropy, since repetition is often valid syntax.
        """
        count, backbone = self.settings.samples, engine.backbone

        def grade(share: Sequence[tuple[Task, int]]) -> list[Any]:
            tasks = [task for task, _ in share]
            seeds = [derive_seed(self.seed, "measures", task.task_id, index) for task, index in share]
            _, rollouts, grades, _ = engine.run(tasks, seeds)
            orders = [ar_ness(rollout.set_at[: backbone.codec.kept(rollout.token_ids)]) for rollout in rollouts]
            valid = [
                grade.valid_syntax if task.has_verdict else syntax(task, [], rollout.text)
                for task, rollout, grade in zip(tasks, rollouts, grades, strict=True)
            ]
            return list(zip(grades, orders, valid, (rollout.text for rollout in rollouts), strict=True))

        samples = [(task, index) for task in self.tasks for index in range(count)]
        grades, orders, valid, written = zip(*distributed.share_out(grade, samples), strict=True)
        measures = {"tasks": len(self.tasks), "syntax_rate": fmean(map(bool, valid)), "ar_ness": mean_ar_ness(orders)}
        if not self.tasks[0].has_verdict:
            real = [task.reference for task in self.tasks if task.reference]
            measures["answer_entropy"] = _entropy(backbone, written)
            return measures | {"real_answer_entropy": _entropy(backbone, real)}
        return measures | _rates([task for task, _ in samples], grades, count)

    def _texts(self, engine: RolloutEngine) -> dict[str, Any]:
        """Measure unconditional samples as ADLM does: by generative perplexity, entropy and MAUVE."""
        backbone, engine = engine.backbone, replace(engine, grader=None)

        def write(seeds: Sequence[int]) -> list[list[int]]:
            rollouts = engine.denoise([Hole("", "")] * len(seeds), [()] * len(seeds), seeds)
            return [rollout.token_ids for rollout in rollouts]

        seeds = [derive_seed(self.seed, "texts", index) for index in range(self.settings.texts)]
        written = distributed.share_out(write, seeds)
        real = [row["ids"][row["start"] : row["start"] + row["tokens"]] for row in self.rows[: self.settings.texts]]
        judge = Judge(self.settings.judge, backbone.device)
        shown = [backbone.tokenizer.batch_decode(ids, skip_special_tokens=True) for ids in (written, real)]
        (ours, our_features), (theirs, their_features) = map(judge.read, shown)
        return {
            "judge": self.settings.judge,
            "generative_perplexity": ours,
            "entropy": mean_entropy(written),
            "real_generative_perplexity": theirs,
            "real_entropy": mean_entropy(real),
            "mauve": mauve(their_features, our_features) if self.settings.mauve else None,
            "texts": shown[0],
        }


def perplexity_bound(backbone: Backbone, rows: Sequence[TrainingRow], draws: int) -> dict[str, Any]:
    """Return exp(nats / tokens), its standard error over masks, and its 95% interval over rows and masks.

    The nats cover a whole canvas, and the tokens count a response with one end token, so filler can't flatter it.
    Every backbone is given the same masks.
    """
    nats = np.array(distributed.share_out(lambda ours: estimate_nats(backbone, ours, draws), rows))
    tokens, numbers = np.array([row["tokens"] for row in rows]), np.arange(len(rows))
    perplexity, by_row = _perplexity(nats.mean(1).sum() / tokens.sum()), nats.mean(1) / tokens
    bounds = interval(by_row, numbers, estimate_limits(by_row, numbers), weights=tokens)
    return {
        "perplexity": perplexity,
        "perplexity_error": perplexity * math.sqrt(nats.var(1, ddof=1).sum() / draws) / int(tokens.sum()),
        "perplexity_interval": bounds and list(map(_perplexity, bounds)),
        "tokens": int(tokens.sum()),
    }


def _perplexity(nats: float) -> float:
    return math.exp(min(nats, 700))  # a float holds no more


class _Draw(NamedTuple):
    row: int
    number: int
    hidden: NDArray[np.int64]  # the tokens under its masks


@torch.inference_mode()
def estimate_nats(backbone: Backbone, rows: Sequence[TrainingRow], draws: int) -> list[list[float]]:
    """Return, for each row, independent estimates of the NELBO of its whole canvas.

    Draws that show the model the same input share one pass. A short text has few masks to draw from, and answers of one
    length to one question look alike once they are wholly masked.
    """
    diffusion, estimates = MaskedDiffusion(backbone.codec), np.zeros((len(rows), draws))

    def corrupted(row: int, draw: int) -> dict[str, torch.Tensor]:
        return diffusion.corrupt(rows[row], random.Random(derive_seed(rows[row]["ids"], draw)))

    alike: dict[str, list[_Draw]] = defaultdict(list)
    for row, draw in np.ndindex(estimates.shape):
        ids, masked, targets = map(np.asarray, itemgetter("input_ids", "masked", "targets")(corrupted(row, draw)))
        alike[digest([ids.tobytes(), masked.tobytes()])].append(_Draw(row, draw, targets[masked]))
    groups = sorted(alike.values(), key=lambda group: -len(rows[group[0].row]["ids"]))
    tokens, start = min(_BATCH_TOKENS, 2 * LOGITS_AT_ONCE // backbone.model.config.vocab_size), 0
    while start < len(groups):
        part = groups[start : start + max(1, tokens // len(rows[groups[start][0].row]["ids"]))]
        batch = diffusion.collate([corrupted(group[0].row, group[0].number) for group in part])
        for each, loss in _mean_losses(backbone, batch, part):
            estimates[each.row, each.number] = loss * len(rows[each.row]["weights"])
        start += len(part)
    return estimates.tolist()


def _mean_losses(
    backbone: Backbone, batch: dict[str, torch.Tensor], groups: Sequence[Sequence[_Draw]]
) -> Iterator[tuple[_Draw, float]]:
    """Yield each draw with the mean cross-entropy of its hidden tokens. Each row of the batch is one group's input."""
    inputs = (batch["input_ids"], batch["attention_mask"], *batch["masked"].nonzero(as_tuple=True))
    log_probs = logits_at(backbone.model, *(each.to(backbone.device) for each in inputs)).float().log_softmax(-1)
    starts = accumulate((len(group[0].hidden) for group in groups), initial=0)
    draws = [(each, start) for group, start in zip(groups, starts, strict=False) for each in group]
    pairs = np.hstack([[start + np.arange(len(each.hidden)), each.hidden] for each, start in draws])
    places, targets = torch.from_numpy(pairs).to(backbone.device)
    found = iter(log_probs[places, targets].tolist())
    return ((each, -fmean(islice(found, len(each.hidden)))) for each, _ in draws)


def _rates(tasks: Sequence[Task], grades: Sequence[Grade], samples: int) -> dict[str, Any]:
    """Average over each task's samples, and then over the tasks. A grader fault counts as no sample."""
    by_task = defaultdict(list)
    for task, grade in zip(tasks, grades, strict=True):
        if grade.status and grade.status.is_judged:
            by_task[task.task_id].append(grade)
    if not by_task:
        raise InputError(f"No answer could be graded. The first fault, on task {tasks[0].task_id}: {grades[0].detail}")
    passes = {name: sum(bool(grade.passed) for grade in own) for name, own in by_task.items()}
    at_k = pass_at_k([(len(own), passes[name]) for name, own in by_task.items()], sorted({1, 10, 100, samples}))
    return {
        "tasks": len(by_task),
        "syntax_rate": fmean(fmean(bool(grade.valid_syntax) for grade in own) for own in by_task.values()),
        "success_rate": fmean(fmean(bool(grade.success) for grade in own) for own in by_task.values()),
        "pass_at_k": {str(k): fmean(rates) for k, rates in at_k.items()},
        "passes": passes,
    }


def _entropy(backbone: Backbone, answers: Sequence[str]) -> float | None:
    return mean_entropy(backbone.tokenizer(list(answers), add_special_tokens=False)["input_ids"]) if answers else None


def mean_entropy(samples: Sequence[Sequence[int]]) -> float:
    """Return the mean entropy of each sample's tokens, in nats. Repetition, which flatters perplexity, lowers it."""
    return fmean(float(entr(np.array(list(Counter(ids).values())) / len(ids)).sum()) for ids in samples)


class Judge:
    """A causal LM that scores and embeds texts."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.tokenizer, self.context = describe_causal_lm(name, "judge")
        self.model = load_causal_lm(name, device, torch.float32)

    @torch.inference_mode()
    def read(self, texts: Sequence[str]) -> tuple[float | None, NDArray[np.float32]]:
        """Return the perplexity over all tokens but each text's first, and the last hidden state of each text."""
        nats, tokens, features = 0.0, 0, []
        for text in texts:
            ids = self.tokenizer.encode(text, truncation=True, max_length=self.context) or [self.tokenizer.eos_token_id]
            row = torch.tensor(ids, device=self.model.device)
            output = self.model(input_ids=row[None], output_hidden_states=True)
            nats += cross_entropy(output.logits[0, :-1], row[1:], reduction="sum").item()
            tokens += len(ids) - 1
            features.append(output.hidden_states[-1][0, -1].cpu().numpy())
        return math.exp(nats / tokens) if tokens else None, np.stack(features)


def mauve(real: NDArray[np.float32], written: NDArray[np.float32]) -> float:
    from mauve import compute_mauve  # an optional dependency

    return float(compute_mauve(p_features=real, q_features=written).mauve)
