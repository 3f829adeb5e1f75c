"""The seconds of a whole run, by stage: how much of each kind of work it does, times what the pilot measured."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from anchordlm.core.canvas import canvas_lengths
from anchordlm.core.task import Splits
from anchordlm.evaluation.arm import Arm
from anchordlm.evaluation.arms import find_arms
from anchordlm.evaluation.specs import EnvSpec
from anchordlm.evaluation.tuned_arms import other_decodings
from anchordlm.recipes.schema import Recipe
from anchordlm.training.scorer_grpo import FITTED_TASKS
from anchordlm.workflows.pilot.headroom import Headroom, unit_seconds
from anchordlm.workflows.pilot.timing import PolicyTimes

_FROM_THE_MENU = ("none", "true_length", "untrained", "warm_start", "policy")  # a scorer's arms that share rollouts


@dataclass
class Estimate:
    recipe: Recipe
    splits: Splits
    headroom: Headroom
    times: PolicyTimes
    predicts_weights: bool  # of the backbone

    def __post_init__(self) -> None:
        assert self.recipe.policy is not None
        self.policy, self.unit = self.recipe.policy, unit_seconds(self.headroom.trials)
        self.env = EnvSpec("", self.splits, self.recipe.evaluation)
        self.tuning = min(len(self.splits.validation), self.recipe.evaluation.fixed_tasks)
        self.rounds = self.recipe.alongside.rounds if self.recipe.alongside else 1

    def seconds(self) -> dict[str, float]:
        stages = self._of_a_scorer() if self.policy.is_scorer else self._of_a_writer()
        arms = [arm for arm in find_arms(self.recipe.evaluation.arms, self.recipe.templates) if self._runs(arm)]
        return stages | {"evaluation": stages.get("evaluation", 0) + self._evaluation([arm.name for arm in arms])}

    def _runs(self, arm: type[Arm]) -> bool:
        if arm.name in ("untrained", "guess_alone"):
            return arm.name == "untrained" and self.policy.is_scorer
        return not arm.obstacle(self.env, None)

    def _validated(self) -> tuple[int, int]:
        """The tasks, and how many times."""
        grpo = self.recipe.grpo
        if not (grpo.steps and grpo.validate_every):
            return 0, 0
        return min(len(self.splits.validation), grpo.validation_tasks), 1 + -(-grpo.steps // grpo.validate_every)

    def _of_a_writer(self) -> dict[str, float]:
        warm, grpo, unit, times, train = (
            self.recipe.warm_start,
            self.recipe.grpo,
            self.unit,
            self.times,
            len(self.splits.train),
        )
        drafts, taught = 0.0, train
        if warm.source == "rollouts":
            solved = fmean(bool(trial["spans"]) for trial in self.headroom.trials)
            passes = (warm.draft_steps or 0) / (self.recipe.decoding.steps or self.recipe.decoding.length)
            draft = min(max(1, passes) * unit["none"], max(unit["none"], unit["more_steps"]))
            drafts = min(train, warm.draft_tasks) * draft * (1 + (warm.draft_samples - 1) * (1 - solved))
            taught = round(min(train, warm.draft_tasks) * solved)
        searched = min(taught, warm.search_tasks) * bool(warm.steps and not self.policy.guesses)
        search = searched * (unit["none"] + warm.search_spans * unit["rollout"])
        step = times.grpo_step + times.invalid_share * grpo.batch_size * unit["rollout"]
        tasks, validations = self._validated()
        warm_start = 0 if self.policy.start else drafts + search + warm.steps * times.warm_start_step
        return {
            "warm_start": times.setting_up + warm_start,
            "grpo": self.rounds * (grpo.steps * step + tasks * validations * (times.proposal + unit["rollout"])),
        }

    def _of_a_scorer(self) -> dict[str, float]:
        """A menu is made once. Unless decoding is random, so is the rollout of each of its choices."""
        grpo, unit, rules = self.recipe.grpo, self.unit, self.headroom.choices_of_rules
        groups, fitted = grpo.steps * grpo.batch_size // grpo.group_size, min(len(self.splits.train), FITTED_TASKS)
        drawn = min(len(self.splits.train), groups)
        if self.recipe.decoding.is_random:
            made = groups * self._distinct(grpo.group_size)
        else:
            made = drawn * self._distinct(grpo.group_size * groups / max(1, drawn))
            made -= drawn * fitted / len(self.splits.train) * min(rules, made / max(1, drawn))  # by the rules already
        tasks, validations = self._validated()
        made += tasks * (validations if self.recipe.decoding.is_random else min(validations, rules))
        new_menus = drawn * (1 - fitted / len(self.splits.train)) + tasks
        training = new_menus * unit["menu"] + made * unit["rollout"] + grpo.steps * grpo.batch_size * unit["remembered"]
        guesser = self.times.setting_up + self.recipe.warm_start.steps * self.times.warm_start_step
        return {
            "warm_start": guesser + fitted * (unit["menu"] + rules * unit["rollout"]),
            "grpo": self.rounds * training,
            "evaluation": len(self.env.tasks) * unit["menu"],
        }

    def _distinct(self, draws: float) -> float:
        """The different choices among that many from one menu."""
        menus = self.headroom.chances_in_training(self.recipe.grpo)
        return fmean(sum(1 - (1 - min(1, chance)) ** draws for chance in chances) for chances in menus)

    def _evaluation(self, arms: Sequence[str]) -> float:
        unit, tasks, tuning, trials = self.unit, len(self.env.tasks), self.tuning, self.headroom.trials
        rollout, is_scorer = unit["rollout"], self.policy.is_scorer
        theirs = fmean(trial["flops"]["menu"] for trial in trials) if is_scorer else self.times.proposal_flops
        matched = rollout * (1 + theirs / fmean(max(1, trial["flops"]["none"]) for trial in trials))
        matched = min(matched, max(rollout, unit["more_steps"] - max(0, unit["none"] - rollout)))
        lengths = fmean(len(canvas_lengths(task.shown, self.recipe.decoding.length)) for task in self.env.tasks)
        costs = {
            "none": tasks * unit["none"],
            "none_full": tasks * unit["more_steps"],
            "none_matched": tasks * matched,
            **dict.fromkeys(
                ["none_tuned", "best_of_n"],
                (tasks + tuning * (1 + len(other_decodings(self.recipe.decoding, self.predicts_weights)))) * matched,
            ),
            "fixed_length": (tasks + tuning * lengths) * rollout,
            "fixed": (tasks + tuning * self.recipe.evaluation.fixed_candidates) * rollout,
            **dict.fromkeys(["warm_start", "policy"], tasks * (self.times.proposal + rollout)),
        }
        shared = [arm for arm in arms if is_scorer and arm in _FROM_THE_MENU]
        of_shared = tasks * min(len(shared), self.headroom.choices_of_rules) * rollout
        return of_shared + sum(costs.get(arm, tasks * rollout) for arm in arms if arm not in shared)
