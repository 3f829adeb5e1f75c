"""The arms of an evaluation. Each rules out one wrong reason for a policy to look good."""

import math
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from anchordlm.backbones.settings import SCRATCH
from anchordlm.causal_lm.baseline import Completion
from anchordlm.causal_lm.local import Transformers
from anchordlm.core.canvas import Anchor, Rollout
from anchordlm.core.limits import AnchorLimits
from anchordlm.core.task import Splits, Task
from anchordlm.evaluation import cells, controls
from anchordlm.evaluation.probes.order import ar_ness
from anchordlm.evaluation.settings import EvalSplit
from anchordlm.policy.format import Proposal, canvas_length, read_proposal, unless_barred, write_anchors
from anchordlm.policy.policy import load_policy, read_policy_card
from anchordlm.policy.spans import draw_spans
from anchordlm.recipes.schema import Recipe
from anchordlm.rollouts import cache
from anchordlm.rollouts.cache import Record
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.utils import distributed
from anchordlm.utils.logging import bar, log
from anchordlm.utils.seeds import derive_seed
from anchordlm.utils.storage import write_lines

Proposer = Callable[[Sequence[Task]], list[Proposal]]
_SPAN_DRAWS = 2000  # reference spans among which `fixed` looks for common ones
_BORROWING = ("shuffled", "random_position", "in_prompt")  # they take the policy's anchors, and so bear its cost


def obstacle(arm: str, splits: Splits, tasks: Sequence[Task], base_model: str | None, guesses: int) -> str | None:
    """Why an arm can't run, if it can't."""
    if arm == "oracle" and not all(task.reference for task in tasks):
        return "not every held-out task has a reference"
    if arm == "fixed" and not splits.validation:
        return "there are no validation tasks to choose on"
    if arm == "shuffled" and len(tasks) < 2:
        return "there is no other task"
    if arm == "policy_alone" and base_model == SCRATCH:
        return "the policy was trained from scratch, and has no base model"
    if arm == "guess_alone" and not (guesses and all(task.hole for task in tasks)):
        return "the policy makes no guesses here"
    return None


@dataclass(frozen=True)
class Arms:
    """Runs arms on the same tasks with the same denoising noise. `saves` gives the file of an arm's records."""

    engine: RolloutEngine
    splits: Splits
    held: EvalSplit
    seed: int
    limits: AnchorLimits
    policy: Path | None  # its warm start lies beside it
    saves: Callable[[str], Path]

    @cached_property
    def tasks(self) -> Sequence[Task]:
        return sample(getattr(self.splits, self.held.split), self.held.tasks)

    def records(self, arm: str) -> list[Record]:
        def prepare() -> cache.Work:
            if arm == "policy_alone":
                return self._alone()
            if arm == "guess_alone":
                return partial(self._guessed, self._by_task("policy"))
            borrowed = self._by_task("policy") if arm in _BORROWING else {}
            return partial(
                self._roll_out, self._engine(arm), self._proposer(arm, borrowed), borrowed, arm == "in_prompt"
            )

        return cache.fill(self.saves(arm), self.tasks, arm, prepare)

    def _by_task(self, arm: str) -> dict[str, Record]:
        return {record["task_id"]: record for record in self.records(arm)}

    def _alone(self) -> cache.Work:
        assert self.policy is not None
        backbone = self.engine.backbone
        writer = Transformers(read_policy_card(self.policy).base_model, None, backbone.device, backbone.dtype)
        writer.measured = ("seconds",)  # the backbone is in memory too
        return partial(cells.written, writer, self.engine.grader, self.engine.decoding, self.seed)

    def _guessed(self, steered: dict[str, Record], tasks: Sequence[Task]) -> list[Record]:
        guesses = [Completion(*steered[task.task_id]["guess"]) for task in tasks]
        grades = self.engine.grader.grade(tasks, [[]] * len(tasks), [guess.text for guess in guesses])
        return [
            cells.graded(task, self.engine.backbone.codec.prompt(task), self.seed, guess.text, grade)
            | {"length": guess.tokens, "kept": guess.tokens, "forward_passes": 0, "flops": guess.flops}
            | {key: steered[task.task_id][key] for key in ("revision", "device", "dtype")}
            | {"seconds": None, "peak_memory": None}
            for task, guess, grade in zip(tasks, guesses, grades, strict=True)
        ]

    def _roll_out(
        self,
        engine: RolloutEngine,
        propose: Proposer,
        borrowed: dict[str, Record],
        as_hints: bool,
        tasks: Sequence[Task],
    ) -> list[Record]:
        backbone, meter = engine.backbone, cells.Meter(str(engine.backbone.device))
        proposals = [unless_barred(*each, self.limits) for each in zip(tasks, propose(tasks), strict=True)]
        proposing = meter.lap() / len(tasks)
        shown, anchors = tasks, [proposal.anchors for proposal in proposals]
        if as_hints:
            shown, anchors = list(map(controls.with_hint, tasks, anchors)), [()] * len(tasks)
        rollouts = engine.denoise(shown, anchors, [cells.noise_seed(self.seed, task) for task in tasks])
        denoising, peak = meter.lap() / len(tasks), meter.peak()
        records = []
        for task, seen, proposal, rollout, grade in zip(
            tasks, shown, proposals, rollouts, engine.grade(tasks, rollouts), strict=True
        ):
            own: Record = {
                "policy_flops": proposal.flops,
                "policy_seconds": proposing * bool(proposal.flops),
                "policy_passes": proposal.passes,
                "peak_memory": peak,
            }
            spent = own | borrowed.get(task.task_id, {})
            records.append(
                cells.graded(task, backbone.codec.prompt(seen), self.seed, rollout.text, grade)
                | {
                    "proposal": proposal.text,
                    "invalid": proposal.invalid,
                    "guess": proposal.guess,
                    **self._canvas(rollout),
                }
                | {key: spent[key] for key in own}
                | {"flops": rollout.flops + spent["policy_flops"], "seconds": denoising + spent["policy_seconds"]}
                | {"forward_passes": rollout.forward_passes + spent["policy_passes"]}
                | {
                    "revision": backbone.revision,
                    "device": str(backbone.device),
                    "dtype": str(backbone.dtype).removeprefix("torch."),
                }
            )
        return records

    def _canvas(self, rollout: Rollout) -> Record:
        codec = self.engine.backbone.codec
        pieces, kept = codec.pieces(rollout.token_ids), codec.kept(rollout.token_ids)
        return {
            "anchors": [asdict(anchor) for anchor in rollout.anchors],
            "length": len(pieces),
            "kept": kept,
            "tokens": pieces,
            "set_at": rollout.set_at,
            "ar_ness": ar_ness(rollout.set_at[:kept]),
        }

    def _engine(self, arm: str) -> RolloutEngine:
        changes: dict[str, Any] = {}
        if arm == "none_full":
            changes = {"steps": None, "schedule": "even", "threshold": None, "remask": None}
        elif arm == "none_matched" and (steps := self.engine.decoding.steps):
            theirs, ours = (sum(record["flops"] for record in self.records(each)) for each in ("policy", "none"))
            changes = {"steps": max(steps, math.ceil(steps * theirs / ours))}
        elif arm in ("random_position", "oracle"):  # their question is about the very place that they name
            changes = {"snap": 0}
        return self.engine.with_decoding(**changes)

    def _proposer(self, arm: str, borrowed: dict[str, Record]) -> Proposer:
        codec = self.engine.backbone.codec
        placed = {name: [Anchor(**anchor) for anchor in record["anchors"]] for name, record in borrowed.items()}
        match arm:
            case "policy" | "warm_start":
                assert self.policy is not None
                policy = load_policy(
                    self.policy if arm == "policy" else self.policy.with_name(arm), self.engine.backbone.device
                )
                return lambda tasks: policy.proposals(
                    self.engine.backbone, tasks, self.engine.decoding, limits=self.limits
                )
            case "fixed":
                return self._always(self._best_fixed())
            case "shuffled":
                donor = controls.donors(list(placed), random.Random(derive_seed(self.seed, "shuffled")))
                return self._each(
                    lambda task, _: controls.drawn_in(placed[donor[task.task_id]], codec, self._length(task))
                )
            case "random_position":
                return self._each(
                    lambda task, rng: controls.move_at_random(placed[task.task_id], codec, self._length(task), rng)
                )
            case "in_prompt":
                return self._each(lambda task, _: placed[task.task_id])
            case "oracle":
                return self._each(self.reference_spans)
            case _:
                return self._always(())

    def _each(self, choose: Callable[[Task, random.Random], Sequence[Anchor]]) -> Proposer:
        def proposal(task: Task) -> Proposal:
            anchors = choose(task, random.Random(derive_seed(self.seed, "arm", task.task_id)))
            return read_proposal(write_anchors(anchors), self.engine.backbone.codec, self._length(task), self.limits)

        return lambda tasks: [proposal(task) for task in tasks]

    def _always(self, anchors: Sequence[Anchor]) -> Proposer:
        return self._each(lambda task, rng: anchors)

    def _length(self, task: Task) -> int:
        return canvas_length(self.engine.backbone.codec.prompt(task), self.engine.decoding.length)

    def reference_spans(self, task: Task, rng: random.Random) -> list[Anchor]:
        return draw_spans(task, task.reference or "", self.engine.backbone.codec, self._length(task), self.limits, rng)

    def _best_fixed(self) -> tuple[Anchor, ...]:
        """The candidate with the most successes on validation tasks; the mean reward breaks ties."""
        tasks = sample(self.splits.validation, self.held.fixed_tasks)
        candidates = self._candidates(tasks)
        path = self.saves("fixed").with_name(f"{self.saves('fixed').stem}_search.jsonl")
        scores = distributed.saved_lines(path)
        with bar("fixed (search)", len(candidates), len(scores)) as progress:
            for anchor in candidates[len(scores) :]:
                records = distributed.share_out(
                    partial(self._roll_out, self.engine, self._always([anchor]), {}, False), tasks
                )
                successes, reward = (sum(record[key] or 0 for record in records) for key in ("success", "reward"))
                scores.append({"anchor": asdict(anchor), "successes": successes, "reward": reward})
                distributed.on_main(partial(write_lines, path, scores))
                progress.update()
        best = max(scores, key=lambda score: (score["successes"], score["reward"]), default=None)
        anchors = (Anchor(**best["anchor"]),) if best else ()
        log.info("The best fixed anchor is %s.", write_anchors(anchors))
        return anchors

    def _candidates(self, tasks: Sequence[Task]) -> list[Anchor]:
        """Half are any policy's commonest anchors, and the rest the references' commonest spans."""
        count, rng = self.held.fixed_candidates, random.Random(derive_seed(self.seed, "fixed"))
        proposals = distributed.share_out(self._proposer("policy", {}), tasks) if self.policy else []
        proposed = Counter(anchor for proposal in proposals for anchor in proposal.anchors)
        drawn = rng.choices(self.splits.train or self.splits.validation, k=_SPAN_DRAWS)
        spans = Counter(span for task in drawn for span in self.reference_spans(task, rng))
        ranked = [*proposed.most_common(-(-count // 2)), *spans.most_common(count)]
        return list(dict.fromkeys(anchor for anchor, _ in ranked))[:count]


def run_arms(recipe: Recipe, engine: RolloutEngine, splits: Splits, policy: Path, saves: Path) -> Arms:
    """The arms of a training run."""
    assert recipe.policy is not None
    return Arms(
        engine, splits, recipe.evaluation, recipe.seed, recipe.policy.limits, policy, lambda arm: saves / f"{arm}.jsonl"
    )


def sample(tasks: Sequence[Task], count: int | None) -> Sequence[Task]:
    """At most `count` tasks, in their order. They are the same for every seed, and a larger count keeps them."""
    if count is None:
        return tasks
    chosen = set(sorted((task.task_id for task in tasks), key=derive_seed)[:count])
    return [task for task in tasks if task.task_id in chosen]
