"""The warm start: supervised training of a new policy's causal LM, on examples that the frozen backbone helps pick."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path

from transformers import AutoModelForCausalLM, set_seed

from anchordlm import rewards
from anchordlm.anchortree import in_context, token_weights
from anchordlm.backbones import scratch
from anchordlm.backbones.settings import SCRATCH
from anchordlm.core.canvas import Anchor
from anchordlm.core.task import Task
from anchordlm.policy.base import LanguageModelPolicy, text_format_of
from anchordlm.policy.kinds import PolicyKind
from anchordlm.policy.settings import PolicySettings
from anchordlm.rewards.grader import Grade
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.rollouts.record_files import Record, fill_records
from anchordlm.training.loop import Example, StageRun, continuation, supervise
from anchordlm.training.settings import WarmStart
from anchordlm.utils.digests import derive_seed
from anchordlm.utils.logging import log

Spans = tuple[Anchor, ...]  # the anchors of one proposal
Answers = tuple[Sequence[Task], Callable[[Task], list[str]]]  # the tasks that have answers, and a function to get them
_TOKENIZER_EXAMPLES = 5000
_KEPT_EXAMPLES = 4096  # after rejection sampling the same few examples recur, so their tokens are kept
_DRAFTED_TASKS = 256  # the backbone drafts answers to this many tasks, where no task has a reference


def warm_start(
    stage: StageRun[WarmStart], settings: PolicySettings, engine: RolloutEngine, tasks: Sequence[Task], decay: float
) -> LanguageModelPolicy:
    """Make a causal LM and teach it to propose. `decay` is AnchorTree's, for `spans: anchortree`."""
    search_file = stage.folder / "checkpoints" / "search.jsonl"
    dataset = WarmStartDataset(stage.settings, text_format_of(settings), engine, tasks, stage.seed, search_file, decay)
    set_seed(stage.seed)
    if settings.model == SCRATCH:
        texts = (text for index in range(_TOKENIZER_EXAMPLES) for text in dataset[index])
        tokenizer = scratch.train_tokenizer(texts, settings.size)
        model = AutoModelForCausalLM.from_config(scratch.decoder_config("llama", settings.size, tokenizer))
        policy = LanguageModelPolicy.around(model, tokenizer, settings, engine.backbone, engine.decoding)
    else:
        policy = LanguageModelPolicy.new(settings, engine.backbone, engine.decoding)
        tokenizer = policy.tokenizer

    @lru_cache(_KEPT_EXAMPLES)
    def example(prompt: str, target: str) -> Example:
        written = tokenizer.encode(target, add_special_tokens=False)
        return continuation(tokenizer(prompt)["input_ids"], [*written, tokenizer.eos_token_id])

    if stage.settings.steps:
        supervise(stage, policy.model, lambda index: example(*dataset[index]))
    return policy


class WarmStartDataset:
    """Pairs of a prompt and the text to write after it. Each pair depends only on its index.

    The anchors are spans of right answers or, where there are none, of the backbone's own drafts. With
    `settings.search_tasks`, rejection sampling picks among the spans, and saves its progress to `search_file`.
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
        self.settings, self.text_format, self.seed, self.decay = settings, kind, seed, decay
        self.engine = replace(engine, limits=kind.limits)
        drafter = engine.with_decoding(steps=settings.draft_steps) if settings.draft_steps else engine
        if settings.source == "rollouts":
            drafts_file = search_file.with_stem("drafts")
            self.tasks, self.answers = _answers_from_rollouts(drafter, settings, tasks, seed, drafts_file)
        else:
            self.tasks, self.answers = _answers_from_references(drafter, tasks, seed)
        self.shuffled = random.Random(seed).sample(self.tasks, len(self.tasks))
        searches = settings.steps and settings.search_tasks and not kind.learns_answers
        self.helpful = self._search(search_file) if searches else []

    def __getitem__(self, index: int) -> tuple[str, str]:
        rng = random.Random(derive_seed(self.seed, "warm_start", index))
        anchors: Spans
        if self.text_format.learns_answers:
            task = self.shuffled[index % len(self.shuffled)]
            return self._prompt(task), self.text_format.write_answer(task, rng.choice(self.answers(task)))
        if self.helpful:
            task, choices = rng.choice(self.helpful)
            anchors = rng.choice(choices) if choices and self._has_anchor(rng) else ()
        else:
            task = rng.choice(self.tasks)
            anchors = self._draw(task, rng) if self._has_anchor(rng) else ()
        return self._prompt(task), self.text_format.write(anchors)

    def _prompt(self, task: Task) -> str:
        return self.text_format.prompt(self.engine.backbone.codec.prompt(task), self.engine.decoding.length)

    def _has_anchor(self, rng: random.Random) -> bool:
        return rng.random() >= self.settings.no_anchor_share

    def _draw(self, task: Task, rng: random.Random) -> Spans:
        answer = rng.choice(self.answers(task))
        return tuple(self.engine.spans(task, answer, rng, self._weights(task, answer)))

    def _search(self, path: Path) -> list[tuple[Task, list[Spans]]]:
        """Return the first `search_tasks` tasks, each with its best choices. The warm start trains on these alone.

        A task on which all choices tie teaches "no anchor". But if spans won on fewer than half of the tasks, it
        teaches its random spans, so that GRPO starts from a policy that proposes anchors.
        """
        tasks = self.shuffled[: self.settings.search_tasks]
        best = {
            record["task_id"]: [tuple(Anchor(**anchor) for anchor in choice) for choice in record["helpful"]]
            for record in fill_records(path, tasks, "trying anchors", lambda: self._try_spans)
        }
        helped = sum(map(any, best.values()))
        log.info("The warm start found a best anchor to imitate for %d of %d tasks.", helped, len(best))
        if 2 * helped < len(best):
            return [(task, best[task.task_id] or self._spans_to_try(task)) for task in tasks]
        return [(task, best[task.task_id]) for task in tasks]

    def _spans_to_try(self, task: Task) -> list[Spans]:
        rng = random.Random(derive_seed(self.seed, "spans", task.task_id))
        return [self._draw(task, rng) for _ in range(self.settings.search_spans)]

    def _try_spans(self, tasks: Sequence[Task]) -> list[Record]:
        """Roll out each task with no anchor and with each drawn choice, and record the best choices as `helpful`.

        No choice is helpful if all earn the same reward. A span that ties with no anchor is kept, or else a backbone
        that often succeeds alone would teach the policy to say nothing.
        """
        groups = [list(dict.fromkeys([(), *self._spans_to_try(task)])) for task in tasks]
        rows = [task for task, choices in zip(tasks, groups, strict=True) for _ in choices]
        seeds = [derive_seed(self.seed, "search", task.task_id) for task in rows]
        rollouts = self.engine.denoise(rows, [choice for choices in groups for choice in choices], seeds, rows)
        outcomes = zip(rollouts, self.engine.grade(rows, rollouts), strict=True)
        records = []
        for task, choices in zip(tasks, groups, strict=True):
            made, grades = zip(*islice(outcomes, len(choices)), strict=True)
            scores = [-float("inf") if grade.reward is None else grade.reward for grade in grades]
            best = [choice for choice, score in zip(choices, scores, strict=True) if min(scores) < score == max(scores)]
            helpful, flops = [list(map(asdict, choice)) for choice in best], sum(rollout.flops for rollout in made)
            records.append({"task_id": task.task_id, "helpful": helpful, "flops": flops})
        return records

    def _weights(self, task: Task, answer: str) -> list[float]:
        if self.settings.spans == "uniform":
            return []
        text, language, offsets = in_context(task, answer, self.engine.backbone.codec.encode_with_offsets(answer)[1])
        return token_weights(text, language, offsets, self.decay)


def _answers_from_references(engine: RolloutEngine, tasks: Sequence[Task], seed: int) -> Answers:
    """Return the solutions that meet their tasks' constraints. They are parsed only when they are asked for."""
    if solved := [task for task in tasks if next(_within_constraints(task), None) is not None]:
        return solved, cache(lambda task: list(_within_constraints(task)))
    lacking = "a reference that meets its constraints" if any(task.solutions for task in tasks) else "a reference"
    log.info("No training task has %s, so the warm start uses the backbone's own drafts.", lacking)
    return _answers_from_drafts(engine, tasks, seed)


def _answers_from_rollouts(
    engine: RolloutEngine, settings: WarmStart, tasks: Sequence[Task], seed: int, path: Path
) -> Answers:
    tasks = random.Random(seed).sample(tasks, min(len(tasks), settings.draft_tasks))
    answers = own_answers(engine, settings, tasks, seed, path)
    if solved := [task for task in tasks if answers[task.task_id]]:
        log.info("The backbone wrote an answer to learn from for %d of %d tasks.", len(solved), len(tasks))
        return solved, lambda task: answers[task.task_id]
    log.warning(
        "No rollout succeeded, so the warm start uses failed ones. Raise warm_start.draft_steps or draft_samples."
    )
    return _answers_from_drafts(engine, tasks, seed)


def _answers_from_drafts(engine: RolloutEngine, tasks: Sequence[Task], seed: int) -> Answers:
    tasks = tasks[:_DRAFTED_TASKS]
    drafts = engine.denoise(tasks, [[]] * len(tasks), [derive_seed(seed, "draft", task.task_id) for task in tasks])
    return tasks, {task: [draft.text] for task, draft in zip(tasks, drafts, strict=True)}.__getitem__


def _within_constraints(task: Task) -> Iterator[str]:
    """Yield the solutions that meet the task's constraints. Others would teach the policy to ignore those."""
    return (text for text in task.solutions if rewards.constraints(task, [], text) == 1)


def own_answers(
    engine: RolloutEngine, settings: WarmStart, tasks: Sequence[Task], seed: int, path: Path
) -> dict[str, list[str]]:
    """Return the backbone's own successful reply to each task, if it finds one, by task id.

    The first try decodes as `engine` does, and only a task that it fails on is sampled again. An answer is the whole
    reply, with any sentence or fence before the code, so its spans lie where the backbone puts them. For a task with
    no verdict it is the sample with the highest reward. Progress is saved to `path`.
    """
    sampler = engine.with_decoding(temperature=settings.draft_temperature)

    def draft(chunk: Sequence[Task]) -> list[Record]:
        best: dict[str, tuple[str, Grade]] = {}
        flops, left = dict.fromkeys((task.task_id for task in chunk), 0), list(chunk)
        for sample in range(settings.draft_samples):
            seeds = [derive_seed(seed, "draft", task.task_id, sample) for task in left]
            batch = (sampler if sample else engine).run(left, seeds)
            for task, rollout, grade in zip(left, batch.rollouts, batch.grades, strict=True):
                flops[task.task_id] += rollout.flops
                if _is_better(grade, best[task.task_id][1] if task.task_id in best else None):
                    best[task.task_id] = rollout.text, grade
            left = [task for task in left if not task.has_verdict or task.task_id not in best]
            if not left:
                break
        return [
            {"task_id": name, "answers": [best[name][0]] if name in best else [], "flops": spent}
            for name, spent in flops.items()
        ]

    return {record["task_id"]: record["answers"] for record in fill_records(path, tasks, "drafts", lambda: draft)}


def _is_better(grade: Grade, best: Grade | None) -> bool:
    if grade.success is not None:
        return grade.success
    return grade.reward is not None and (best is None or grade.reward > (best.reward or 0))
