"""The warm start's examples. Each is a prompt and what to write after it, and depends only on its index."""

import random
from collections.abc import Sequence
from pathlib import Path

from anchordlm import rewards
from anchordlm.anchortree.weights import in_context, token_weights
from anchordlm.core.task import Task
from anchordlm.policy.format import canvas_length, write_anchors, write_guess, write_prompt
from anchordlm.policy.spans import draw_spans
from anchordlm.recipes.schema import Recipe
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.training.rejection_sampling import Choice, helpful_spans
from anchordlm.utils.logging import log
from anchordlm.utils.seeds import derive_seed

Demonstration = tuple[str, str]
_DRAFTS = 256  # tasks that the backbone drafts answers to, where none has a reference


class WarmStartDataset:
    def __init__(self, recipe: Recipe, engine: RolloutEngine, tasks: Sequence[Task], folder: Path) -> None:
        assert recipe.policy is not None
        self.recipe, self.engine, self.settings = recipe, engine, recipe.policy
        # Spans of an answer that breaks the task's constraints would teach the policy to ignore them.
        self.answers = [
            (task, answers)
            for task in tasks
            if (answers := [text for text in task.solutions if rewards.constraints(task, [], text) == 1])
        ]
        if not self.answers:
            log.info("No training task has a reference that meets its constraints. Using the backbone's own drafts.")
            tasks = tasks[:_DRAFTS]
            seeds = [derive_seed(recipe.seed, "draft", task.task_id) for task in tasks]
            drafts = engine.denoise(tasks, [[]] * len(tasks), seeds)
            self.answers = [(task, [draft.text]) for task, draft in zip(tasks, drafts, strict=True)]
        self.shuffled = random.Random(recipe.seed).sample(self.answers, len(self.answers))
        searches = recipe.warm_start.steps and recipe.warm_start.search_tasks and not self.settings.guesses
        self.helpful = self._search(folder) if searches else []

    def __getitem__(self, index: int) -> Demonstration:
        rng = random.Random(derive_seed(self.recipe.seed, "warm_start", index))
        anchors: Choice
        if self.settings.guesses:
            task, answers = self.shuffled[index % len(self.shuffled)]
            assert task.hole is not None
            return self._prompt(task), write_guess(task.hole, rng.choice(answers))
        if self.helpful:
            task, choices = rng.choice(self.helpful)
            anchors = rng.choice(choices) if choices and self._has_anchor(rng) else ()
        else:
            task, answers = rng.choice(self.answers)
            anchors = self._draw(task, answers, rng) if self._has_anchor(rng) else ()
        return self._prompt(task), write_anchors(anchors)

    def _prompt(self, task: Task) -> str:
        return write_prompt(self.engine.backbone.codec.prompt(task), self.engine.decoding.length, self.settings.guesses)

    def _has_anchor(self, rng: random.Random) -> bool:
        return rng.random() >= self.recipe.warm_start.no_anchor_share

    def _draw(self, task: Task, answers: Sequence[str], rng: random.Random) -> Choice:
        answer, codec = rng.choice(answers), self.engine.backbone.codec
        length = canvas_length(codec.prompt(task), self.engine.decoding.length)
        return tuple(draw_spans(task, answer, codec, length, self.settings.limits, rng, self._weights(task, answer)))

    def _search(self, folder: Path) -> list[tuple[Task, list[Choice]]]:
        """Where every choice earns the same, the lesson is "no anchor". If that is on most tasks, it is their spans
        instead, since GRPO could find nothing from a policy that hardly ever anchors.
        """
        settings, seed = self.recipe.warm_start, self.recipe.seed
        answers = dict(self.shuffled[: settings.search_tasks])

        def draw(task: Task) -> list[Choice]:
            rng = random.Random(derive_seed(seed, "spans", task.task_id))
            return [self._draw(task, answers[task], rng) for _ in range(settings.search_spans)]

        found = helpful_spans(self.engine, list(answers), draw, seed, folder / "checkpoints" / "search.jsonl")
        helped = sum(map(any, found.values()))
        log.info("The search found a best span for %d of %d tasks.", helped, len(found))
        return [(task, found[task.task_id] or (draw(task) if 2 * helped < len(found) else [])) for task in answers]

    def _weights(self, task: Task, answer: str) -> list[float]:
        if self.recipe.warm_start.spans == "uniform":
            return []
        text, language, offsets = in_context(task, answer, self.engine.backbone.codec.encode_with_offsets(answer)[1])
        return token_weights(text, language, offsets, self.recipe.anchortree.decay)
