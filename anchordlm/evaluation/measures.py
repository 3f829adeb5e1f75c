"""A backbone by itself, on held-out data. docs/finetuning.md explains each measure."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from itertools import islice
from statistics import fmean
from typing import Any

from anchordlm.backbones.backbone import Backbone
from anchordlm.causal_lm.loading import describe_causal_lm
from anchordlm.core.canvas import Hole
from anchordlm.core.decoding import Decoding
from anchordlm.core.task import Splits, Task
from anchordlm.evaluation import texts
from anchordlm.evaluation.pass_at_k import pass_at_k
from anchordlm.evaluation.perplexity import perplexity_bound
from anchordlm.evaluation.probes.order import ar_ness, mean_ar_ness
from anchordlm.evaluation.settings import EvalSplit, Measures
from anchordlm.evaluation.specs import sample
from anchordlm.rewards import syntax
from anchordlm.rewards.execution import require
from anchordlm.rewards.grader import Grade
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.training.labels import unlabelled
from anchordlm.training.rows import TrainingRow, TrainingRows, fitting, solutions
from anchordlm.utils import distributed
from anchordlm.utils.errors import InputError
from anchordlm.utils.seeds import derive_seed

_LOOKED_AT = 20  # held-out rows that are read for each one that is used


class Measurer:
    """Building one checks the settings and reads the held-out data. It loads no weights."""

    def __init__(
        self, settings: Measures, held_out: EvalSplit, rows: TrainingRows, splits: Splits, decoding: Decoding, seed: int
    ) -> None:
        self.settings, self.split, self.decoding, self.seed = settings, held_out.split, decoding, seed
        split = held_out.split
        maker, count = replace(rows.maker, labeller=unlabelled), self.settings.rows
        tasks: Sequence[Task] = getattr(splits, split)
        if rows.corpus:
            candidates = fitting(islice(maker.from_documents(rows.corpus.documents(split)), _LOOKED_AT * count), split)
            self.rows = heapq.nsmallest(count, candidates, key=lambda row: derive_seed(row["ids"]))
        else:
            self.rows = list(fitting(maker.from_tasks(solutions(sample(tasks, count), first_only=True)), split))
        judged = [task for task in tasks if task.is_graded] or [task for task in tasks if task.is_python and task.hole]
        self.tasks = sample(judged if self.settings.samples else [], held_out.tasks)
        if not self.rows and not self.tasks:
            fix = f"Name some in finetune.data.{split}" if rows.corpus else "Add some to the env"
            raise InputError(f"There is no {split} data to measure on. {fix}, or set measures=null.")
        require(self.tasks)
        if self.settings.samples > 1 and self.tasks and not decoding.is_random:
            raise InputError(
                "measures.samples is above 1, but every sample would be the same. Set decoding.temperature."
            )
        if self.settings.texts:
            self._check_texts()

    def _check_texts(self) -> None:
        if not self.decoding.temperature:
            raise InputError("measures.texts draws unconditional samples. Set decoding.temperature, usually to 1.")
        if len(self.rows) < self.settings.texts:
            raise InputError(
                f"measures.texts is {self.settings.texts}, and each is set beside a held-out row, but there are "
                f"{len(self.rows)}. Lower it, or raise measures.rows."
            )
        if self.settings.mauve and not find_spec("mauve"):
            raise InputError("measures.mauve needs mauve-text. Install anchordlm's extra `mauve`.")
        describe_causal_lm(self.settings.judge, "judge")

    def run(self, engine: RolloutEngine) -> dict[str, Any]:
        backbone = engine.backbone
        measures: dict[str, Any] = {
            "backbone": backbone.name,
            "split": self.split,
            "seed": self.seed,
            "decoding": engine.decoding.model_dump(),
            "parameters": backbone.model.num_parameters(),
        }
        if self.rows and not (backbone.codec.block or backbone.codec.uniform_canvas):
            measures |= perplexity_bound(backbone, self.rows, self.settings.draws)
        if self.tasks:
            measures |= self.answers(engine)
        if self.settings.texts:
            measures |= self._texts(engine)
        return measures

    def answers(self, engine: RolloutEngine) -> dict[str, Any]:
        """Python with no tests has its syntax measured, and its entropy, since repetition is often valid syntax."""
        count, backbone = self.settings.samples, engine.backbone

        def grade(ours: Sequence[tuple[Task, int]]) -> list[Any]:
            tasks = [task for task, _ in ours]
            seeds = [derive_seed(self.seed, "measures", task.task_id, index) for task, index in ours]
            _, rollouts, grades, _ = engine.run(tasks, seeds)
            orders = [ar_ness(rollout.set_at[: backbone.codec.kept(rollout.token_ids)]) for rollout in rollouts]
            valid = [
                grade.valid_syntax if task.is_graded else syntax(task, [], rollout.text)
                for task, rollout, grade in zip(tasks, rollouts, grades, strict=True)
            ]
            return list(zip(grades, orders, valid, (rollout.text for rollout in rollouts), strict=True))

        samples = [(task, index) for task in self.tasks for index in range(count)]
        grades, orders, valid, written = zip(*distributed.share_out(grade, samples), strict=True)
        measures = {"tasks": len(self.tasks), "syntax_rate": fmean(map(bool, valid)), "ar_ness": mean_ar_ness(orders)}
        if not self.tasks[0].is_graded:
            real = [task.reference for task in self.tasks if task.reference]
            return measures | {
                "answer_entropy": _entropy(backbone, written),
                "real_answer_entropy": _entropy(backbone, real) if real else None,
            }
        return measures | _rates([task for task, _ in samples], grades, count)

    def _texts(self, engine: RolloutEngine) -> dict[str, Any]:
        backbone, engine = engine.backbone, replace(engine, grader=None)

        def write(seeds: Sequence[int]) -> list[list[int]]:
            rollouts = engine.denoise([Hole("", "")] * len(seeds), [()] * len(seeds), seeds)
            return [rollout.token_ids for rollout in rollouts]

        written = distributed.share_out(
            write, [derive_seed(self.seed, "texts", index) for index in range(self.settings.texts)]
        )
        real = [_content(row) for row in self.rows[: self.settings.texts]]
        judge = texts.Judge(self.settings.judge, backbone.device)
        shown = [backbone.tokenizer.batch_decode(ids, skip_special_tokens=True) for ids in (written, real)]
        (ours, our_features), (theirs, their_features) = map(judge.read, shown)
        return {
            "judge": self.settings.judge,
            "generative_perplexity": ours,
            "entropy": texts.mean_entropy(written),
            "real_generative_perplexity": theirs,
            "real_entropy": texts.mean_entropy(real),
            "mauve": texts.mauve(their_features, our_features) if self.settings.mauve else None,
            "texts": shown[0],
        }


def _rates(tasks: Sequence[Task], grades: Sequence[Grade], samples: int) -> dict[str, Any]:
    """Average over each task's samples, and then over the tasks. A grader fault is no sample."""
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


def _entropy(backbone: Backbone, answers: Sequence[str]) -> float:
    return texts.mean_entropy(backbone.tokenizer(list(answers), add_special_tokens=False)["input_ids"])


def _content(row: TrainingRow) -> list[int]:
    return row["ids"][row["start"] : row["start"] + row["tokens"]]
