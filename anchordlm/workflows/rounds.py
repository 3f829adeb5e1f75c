"""Train the policy and the backbone in turns. Each turn leaves a folder under rounds/, so a run resumes at any."""

from pathlib import Path
from typing import Any

from datasets import IterableDataset

from anchordlm.backbones.description import describe
from anchordlm.core.task import Splits
from anchordlm.evaluation.perplexity import perplexity_bound
from anchordlm.evaluation.runner import ArmRunner
from anchordlm.recipes.schema import Recipe
from anchordlm.rewards.grader import Grader
from anchordlm.rollouts.cache import Record
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.rollouts.ranking import if_judged, known_mean
from anchordlm.training.backbone_sft import finetune
from anchordlm.training.policy_grpo import one_vllm_engine
from anchordlm.training.rows import TrainingRow, solutions
from anchordlm.utils import distributed
from anchordlm.utils.logging import log
from anchordlm.utils.seeds import derive_seed
from anchordlm.utils.storage import read_lines, write_lines
from anchordlm.workflows.preflight import Prepared
from anchordlm.workflows.stages import (
    MEMO,
    SUCCESSES,
    backbone_card,
    open_engine,
    policy_cells,
    stage_run,
    trained_policy,
    warmed_policy,
)

_DRAWS = 4  # masks for each held-out answer, in the perplexity bound


class Rounds:
    def __init__(self, prepared: Prepared, splits: Splits, grader: Grader, folder: Path) -> None:
        assert prepared.recipe.alongside and prepared.recipe.finetune
        self.settings, self.stage, self.rows = prepared.recipe.alongside, prepared.recipe.finetune, prepared.rows
        self.recipe, self.checkpoint = (
            prepared.recipe,
            prepared.checkpoint,
        )  # the recipe always names the newest backbone
        self.splits, self.grader, self.folder = splits, grader, folder.resolve()
        self.progress: list[dict[str, Any]] = distributed.saved_lines(self.folder / "rounds" / "progress.jsonl")
        self._engine: RolloutEngine | None = None
        self._memo = self.folder / MEMO / "start"  # each backbone has its own

    @one_vllm_engine()
    def run(self) -> Path:
        """Returns the last policy. `engine` and `recipe` then have the last backbone."""
        if self.stage.steps:
            self._update_backbone(0, self.recipe, self.folder)
        policy = self.folder / "warm_start"
        if not distributed.exists(policy):
            warmed_policy(self.recipe, self.engine, self.splits.train, self.folder)
        self._measure(0, "start", policy)
        rate = self.settings.learning_rate or self.stage.learning_rate
        update = self.stage.model_copy(update={"steps": self.settings.steps, "learning_rate": rate, "ramp_share": 0})
        for number in range(1, self.settings.rounds + 1):
            here, seed = self.folder / "rounds" / str(number), derive_seed(self.recipe.seed, "round", number) % 2**32
            recipe = self.recipe.model_copy(update={"seed": seed, "finetune": update})
            if recipe.grpo.steps:
                if not distributed.exists(here / "policy"):
                    trained_policy(recipe, self.engine, self.splits, policy, here)
                self._measure(number, "policy", policy := here / "policy")
            if update.steps:
                self._update_backbone(number, recipe, here)
                self._measure(number, "backbone", policy)
        return policy

    @property
    def engine(self) -> RolloutEngine:
        """Loaded only when there is work for it."""
        self._engine = self._engine or open_engine(self.recipe, self.grader, self._memo)
        return self._engine

    def _update_backbone(self, number: int, recipe: Recipe, here: Path) -> None:
        is_last = number == (self.settings.rounds if self.settings.steps else 0)
        destination = (self.folder if is_last else self.folder / "rounds" / str(number)) / "backbone"
        self._engine = None  # makes room for the copy that is trained
        if not distributed.exists(destination):
            rows = self.rows.dataset()
            if number and isinstance(rows, IterableDataset):  # a stream goes on from about where the last turn left it
                used = (self.stage.steps + (number - 1) * self.settings.steps) * self.stage.batch_size
                rows = rows.repeat(None).skip(used)
            stage, card = stage_run(recipe, "finetune", here), backbone_card(recipe, self.checkpoint)
            finetune(
                stage, rows, self.checkpoint, destination, card, self._successes(here), self.settings.rollout_share
            )
        self.recipe, self.checkpoint = self.recipe.with_backbone(destination), describe(str(destination))
        self._memo = self.folder / MEMO / str(number)

    def _successes(self, here: Path) -> list[TrainingRow]:
        """This round's distinct rollouts that passed their tests and met their constraints."""
        tasks = {task.task_id: task for task in self.splits.train}
        lines = (line for path in (here / SUCCESSES).glob("*.jsonl") for line in read_lines(path))
        answers = sorted({(line["task_id"], line["text"]) for line in lines})
        rows = list(filter(None, self.rows.maker.from_tasks((tasks[name], text) for name, text in answers)))
        if here != self.folder:
            log.info("This round has %d distinct successes for the backbone to learn from.", len(rows))
        return rows

    def _measure(self, number: int, after: str, policy: Path) -> None:
        """On validation tasks, so that the test split is seen once, at the end."""
        if any((point["round"], point["after"]) == (number, after) for point in self.progress):
            return
        held_out = self.recipe.evaluation.model_copy(
            update={"split": "validation", "tasks": self.settings.tasks, "arms": ["policy"]}
        )
        saves = self.folder / "checkpoints" / "progress" / f"{number}-{after}"
        cell = policy_cells(held_out, self.engine, self.splits, policy, saves)[-1]
        arms = ArmRunner(self.engine, cell, self.recipe.seed)
        point: dict[str, Any] = {"round": number, "after": after}
        if after == "policy":  # the backbone is as it was
            point = self.progress[-1] | point
        else:
            rows = list(filter(None, self.rows.maker.from_tasks(solutions(cell.env.tasks, first_only=True))))
            has_bound = rows and not self.checkpoint.codec.uniform_canvas
            point |= perplexity_bound(self.engine.backbone, rows, _DRAWS) if has_bound else {"perplexity": None}
            point["none"] = _success_rate(arms.records("none"))
        point["policy"] = _success_rate(arms.records("policy"))
        rates = ("unknown" if point[arm] is None else f"{point[arm]:.1%}" for arm in ("policy", "none"))
        log.info("Round %d, %s: success is %s with the policy, %s without.", number, after, *rates)
        self.progress.append(point)
        distributed.on_main(lambda: write_lines(self.folder / "rounds" / "progress.jsonl", self.progress))


def _success_rate(records: list[Record]) -> float | None:
    """The share of the judged rollouts that succeeded. A grader fault is no failure."""
    return known_mean([if_judged(record["status"], record["success"]) for record in records])
