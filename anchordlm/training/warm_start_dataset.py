"""The warm start's examples. Each is a prompt and what to write after it, and depends only on its index."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from anchordlm import rewards
from anchordlm.anchortree.weights import in_context, token_weights
from anchordlm.core.task import Task
from anchordlm.policy.kind import PolicyKind
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.training.own_answers import own_answers
from anchordlm.training.rejection_sampling import Choice, helpful_spans
from anchordlm.training.settings import WarmStart
from anchordlm.utils.logging import log
from anchordlm.utils.seeds import derive_seed

Demonstration = tuple[str, str]
Answers = tuple[Sequence[Task], Callable[[Task], list[str]]]  # the tasks that have some, and what gives them
_DRAFTS = 256  # tasks that the backbone drafts answers to, where none has a reference


class WarmStartDataset:
    """Spans of right answers or, where there are none, of the backbone's own drafts.

    With `settings.search_tasks`, rejection sampling picks among them, and saves its progress to `search_file`.
    """

    def __init__(
        self,
        settings: WarmStart,
        kind: PolicyKind,
        engine: RolloutEngine,
        tasks: Sequence[Task],
        seed: int,
        search_file: Path,
        decay: float,
    ) -> None:
        self.settings, self.kind, self.seed, self.decay = settings, kind, seed, decay
        self.engine = replace(engine, limits=kind.limits)
        drafter = engine.with_decoding(steps=settings.draft_steps) if settings.draft_steps else engine
        if settings.source == "rollouts":
            self.tasks, self.answers = _own_answers(drafter, settings, tasks, seed, search_file.with_stem("drafts"))
        else:
            self.tasks, self.answers = answers_to_learn_from(drafter, tasks, seed)
        self.shuffled = random.Random(seed).sample(self.tasks, len(self.tasks))
        searches = settings.steps and settings.search_tasks and not kind.learns_answers
        self.helpful = self._search(search_file) if searches else []

    def __getitem__(self, index: int) -> Demonstration:
        rng = random.Random(derive_seed(self.seed, "warm_start", index))
        anchors: Choice
        if self.kind.learns_answers:
            task = self.shuffled[index % len(self.shuffled)]
            return self._prompt(task), self.kind.write_answer(task, rng.choice(self.answers(task)))
        if self.helpful:
            task, choices = rng.choice(self.helpful)
            anchors = rng.choice(choices) if choices and self._has_anchor(rng) else ()
        else:
            task = rng.choice(self.tasks)
            anchors = self._draw(task, rng) if self._has_anchor(rng) else ()
        return self._prompt(task), self.kind.write(anchors)

    def _prompt(self, task: Task) -> str:
        return self.kind.prompt(self.engine.backbone.codec.prompt(task), self.engine.decoding.length)

    def _has_anchor(self, rng: random.Random) -> bool:
        return rng.random() >= self.settings.no_anchor_share

    def _draw(self, task: Task, rng: random.Random) -> Choice:
        answer = rng.choice(self.answers(task))
        return tuple(self.engine.spans(task, answer, rng, self._weights(task, answer)))

    def _search(self, path: Path) -> list[tuple[Task, list[Choice]]]:
        """Where every choice earns the same, the target is "no anchor". If that is on most tasks, it is their spans
        instead, since GRPO could find nothing from a policy that hardly ever anchors.
        """
        tasks = self.shuffled[: self.settings.search_tasks]

        def draw(task: Task) -> list[Choice]:
            rng = random.Random(derive_seed(self.seed, "spans", task.task_id))
            return [self._draw(task, rng) for _ in range(self.settings.search_spans)]

        best = helpful_spans(self.engine, tasks, draw, self.seed, path)
        helped = sum(map(any, best.values()))
        log.info("Rejection sampling found a best span for %d of %d tasks.", helped, len(best))
        return [(task, best[task.task_id] or (draw(task) if 2 * helped < len(best) else [])) for task in tasks]

    def _weights(self, task: Task, answer: str) -> list[float]:
        if self.settings.spans == "uniform":
            return []
        text, language, offsets = in_context(task, answer, self.engine.backbone.codec.encode_with_offsets(answer)[1])
        return token_weights(text, language, offsets, self.decay)


def answers_to_learn_from(engine: RolloutEngine, tasks: Sequence[Task], seed: int) -> Answers:
    """Only the answers that are asked for are parsed."""
    if solved := [task for task in tasks if next(_within_constraints(task), None) is not None]:
        return solved, cache(lambda task: list(_within_constraints(task)))
    lacking = "a reference that meets its constraints" if any(task.solutions for task in tasks) else "a reference"
    log.info("No training task has %s, so the warm start uses the backbone's own drafts.", lacking)
    return _drafts(engine, tasks, seed)


def _own_answers(engine: RolloutEngine, settings: WarmStart, tasks: Sequence[Task], seed: int, path: Path) -> Answers:
    tasks = random.Random(seed).sample(tasks, min(len(tasks), settings.draft_tasks))
    answers = own_answers(engine, settings, tasks, seed, path)
    if solved := [task for task in tasks if answers[task.task_id]]:
        log.info("The backbone wrote an answer to learn from for %d of %d tasks.", len(solved), len(tasks))
        return solved, lambda task: answers[task.task_id]
    log.warning(
        "No rollout succeeded, so the warm start uses failed ones. Raise warm_start.draft_steps or draft_samples."
    )
    return _drafts(engine, tasks, seed)


def _drafts(engine: RolloutEngine, tasks: Sequence[Task], seed: int) -> Answers:
    tasks = tasks[:_DRAFTS]
    drafts = engine.denoise(tasks, [[]] * len(tasks), [derive_seed(seed, "draft", task.task_id) for task in tasks])
    return tasks, {task: [draft.text] for task, draft in zip(tasks, drafts, strict=True)}.__getitem__


def _within_constraints(task: Task) -> Iterator[str]:
    """Spans of an answer that breaks the task's constraints would teach the policy to ignore them."""
    return (text for text in task.solutions if rewards.constraints(task, [], text) == 1)
