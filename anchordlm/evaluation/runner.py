"""Run a cell's arm on a backbone, with one seed."""

import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial

from anchordlm.causal_lm.baseline import Completion
from anchordlm.causal_lm.local import Transformers
from anchordlm.core.canvas import Anchor, Hole, Rollout
from anchordlm.core.task import Task
from anchordlm.evaluation import cells
from anchordlm.evaluation.arms import ARMS
from anchordlm.evaluation.probes.order import ar_ness
from anchordlm.evaluation.records import Meter, baseline_records, graded_record, noise_seed
from anchordlm.evaluation.specs import Cell, sample
from anchordlm.policy.format import write_anchors
from anchordlm.policy.menu import Menu
from anchordlm.policy.policy import Policy, load_policy
from anchordlm.rollouts import cache
from anchordlm.rollouts.cache import Record
from anchordlm.rollouts.engine import Proposer, RolloutEngine
from anchordlm.rollouts.menus import proposer_for, saved_menus
from anchordlm.utils import distributed
from anchordlm.utils.devices import dtype_name
from anchordlm.utils.logging import bar, log
from anchordlm.utils.seeds import derive_seed
from anchordlm.utils.storage import write_lines

_SPAN_DRAWS = 2000  # reference spans among which `fixed` looks for common ones


class ArmRunner:
    """What an arm works with. Records are saved as they finish, and made only once."""

    def __init__(self, engine: RolloutEngine, cell: Cell, seed: int) -> None:
        assert engine.grader is not None
        self.engine, self.grader = replace(engine, decoding=cell.decoding, limits=cell.limits), engine.grader
        self.cell, self.seed = cell, seed

    def records(self, name: str | None = None) -> list[Record]:
        """The cell's own, or those of a built-in arm with the cell's tasks, policy and decoding."""
        cell = replace(self.cell, arm=ARMS[name]) if name else self.cell
        return cells.fill(cell, self.seed, self.grader, lambda: cell.arm(self).records)

    def by_task(self, name: str | None = None) -> dict[str, Record]:
        return {record["task_id"]: record for record in self.records(name)}

    def policy(self, before_grpo: bool = False) -> Policy:
        assert self.cell.policy is not None
        folder = self.cell.policy.warm_start if before_grpo else self.cell.policy.folder
        backbone = self.engine.backbone
        return distributed.on_each(partial(load_policy, folder, backbone.device, backbone=backbone))

    def policy_proposer(self, tasks: Sequence[Task], before_grpo: bool = False) -> Proposer:
        return proposer_for(self.engine, self.policy(before_grpo), tasks)

    def menus(self, policy: Policy, tasks: Sequence[Task]) -> dict[Task, Menu]:
        return saved_menus(self.engine, policy, tasks)

    def roll_out(
        self,
        engine: RolloutEngine,
        tasks: Sequence[Task],
        proposer: Proposer | None,
        borrowed: Mapping[str, Record],
        hint: Callable[[Task, Sequence[Anchor]], Task] | None = None,
    ) -> list[Record]:
        """An arm that takes its anchors from the policy's `borrowed` records bears their cost."""
        backbone, meter, saved = engine.backbone, Meter(str(engine.backbone.device)), engine.seconds_saved
        proposals, rollouts, grades, seconds = engine.run(
            tasks, [noise_seed(self.seed, task) for task in tasks], proposer, hint
        )
        records, peak = [], meter.peak()
        seconds["denoise"] += engine.seconds_saved - saved  # a remembered rollout reports what it cost to make
        for task, proposal, rollout, grade in zip(tasks, proposals, rollouts, grades, strict=True):
            costs: Record = {
                "policy_flops": proposal.flops,
                "policy_seconds": seconds["propose"] / len(tasks) * bool(proposal.flops) + proposal.seconds,
                "policy_passes": proposal.passes,
                "peak_memory": peak,
            }
            costs = {key: borrowed.get(task.task_id, {}).get(key, cost) for key, cost in costs.items()}
            shown = backbone.codec.prompt(hint(task, proposal.anchors) if hint else task)
            records.append(
                {
                    **graded_record(task, shown, self.seed, rollout.text, grade),
                    "proposal": proposal.text,
                    "invalid": proposal.invalid,
                    "guess": proposal.guess,
                    **self._canvas(rollout, isinstance(shown, Hole)),
                    **costs,
                    "flops": rollout.flops + costs["policy_flops"],
                    "seconds": seconds["denoise"] / len(tasks) + costs["policy_seconds"],
                    "forward_passes": rollout.forward_passes + costs["policy_passes"],
                    "revision": backbone.revision,
                    "device": str(backbone.device),
                    "dtype": dtype_name(backbone.dtype),
                }
            )
        return records

    def _canvas(self, rollout: Rollout, is_hole: bool) -> Record:
        codec = self.engine.backbone.codec
        pieces, kept = codec.pieces(rollout.token_ids, is_hole), codec.kept(rollout.token_ids)
        return {
            "anchors": [asdict(anchor) for anchor in rollout.anchors],
            **({"cut_off": [asdict(anchor) for anchor in rollout.cut_off]} if rollout.cut_off else {}),
            "length": len(pieces),
            "kept": kept,
            "tokens": pieces,
            "token_ids": rollout.token_ids[:kept],
            "set_at": rollout.set_at,
            "score": rollout.score,
            "ar_ness": ar_ness(rollout.set_at[:kept]),
        }

    def base_model_work(self) -> cache.Work:
        assert self.cell.policy is not None
        backbone = self.engine.backbone
        baseline = Transformers(self.cell.policy.card.base_model, None, backbone.device, backbone.dtype)
        baseline.measured = ("seconds",)  # the backbone is in memory too
        return partial(baseline_records, baseline, self.grader, self.engine.decoding, self.seed)

    def grade_guesses(self, tasks: Sequence[Task], steered: Mapping[str, Record]) -> list[Record]:
        guesses = [Completion(*steered[task.task_id]["guess"]) for task in tasks]
        written = [self.engine.backbone.codec.encode(guess.text) for guess in guesses]
        grades = self.grader.grade(tasks, [[]] * len(tasks), [guess.text for guess in guesses], written)
        return [
            graded_record(task, self.engine.backbone.codec.prompt(task), self.seed, guess.text, grade)
            | {"length": guess.tokens, "kept": guess.tokens, "forward_passes": 0, "flops": guess.flops}
            | {key: steered[task.task_id][key] for key in ("revision", "device", "dtype")}
            | {"seconds": None, "peak_memory": None, "token_ids": token_ids}
            for task, guess, token_ids, grade in zip(tasks, guesses, written, grades, strict=True)
        ]

    @property
    def tuning_tasks(self) -> Sequence[Task]:
        return sample(self.cell.env.splits.validation, self.cell.env.settings.fixed_tasks)

    def best_on_validation(
        self, kind: str, candidates: Sequence[Record], run: Callable[[Record, Sequence[Task]], list[Record]]
    ) -> Record | None:
        scores = distributed.saved_lines(path := self.cell.search_file(self.seed))
        if scores and cache.saved(self.cell.file(self.seed)):
            candidates = candidates[: len(scores)]  # its rollouts rest on that choice, though a release may add more
        with bar(f"{self.cell.arm.name} (search)", len(candidates), len(scores)) as progress:
            for candidate in candidates[len(scores) :]:
                records = distributed.share_out(partial(run, candidate), self.tuning_tasks)
                scores.append({kind: candidate} | cells.trial_score(self.cell, self.grader, records))
                distributed.on_main(partial(write_lines, path, scores))
                progress.update()
        return None if (best := cells.best_trial(scores)) is None else scores[best][kind]

    def best_fixed_anchor(self) -> tuple[Anchor, ...]:
        def pin(anchor: Record, tasks: Sequence[Task]) -> list[Record]:
            proposals = [self.engine.proposal(task, [Anchor(**anchor)]) for task in tasks]
            return self.roll_out(self.engine, tasks, lambda _: proposals, {})

        best = self.best_on_validation("anchor", list(map(asdict, self._fixed_candidates(self.tuning_tasks))), pin)
        anchors = (Anchor(**best),) if best else ()
        log.info("The best fixed anchor is %s.", write_anchors(anchors))
        return anchors

    def _fixed_candidates(self, tasks: Sequence[Task]) -> list[Anchor]:
        """Half are any policy's commonest anchors. The rest are common spans of references, or else of drafts."""
        splits, count = self.cell.env.splits, self.cell.env.settings.fixed_candidates
        rng = random.Random(derive_seed(self.seed, "fixed"))
        proposals = distributed.share_out(self.policy_proposer(tasks), tasks) if self.cell.policy else []
        proposed = Counter(anchor for proposal in proposals for anchor in proposal.anchors)
        answers = [(task, task.reference) for task in splits.train or splits.validation]
        if not any(task.is_graded or answer for task, answer in answers):
            drafts = distributed.share_out(lambda chunk: self.roll_out(self.engine, chunk, None, {}), tasks)
            answers = [(task, draft["text"]) for task, draft in zip(tasks, drafts, strict=True)]
        drawn = rng.choices(answers, k=_SPAN_DRAWS)
        spans = Counter(span for task, answer in drawn for span in self.engine.spans(task, answer, rng))
        ranked = [*proposed.most_common(-(-count // 2)), *spans.most_common(count)]
        return list(dict.fromkeys(anchor for anchor, _ in ranked))[:count]
