"""Make an arm's records for rollouts.jsonl with `ArmRunner`, measure their costs, and grade saved ones again."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from time import perf_counter

import torch

from anchordlm import migrations
from anchordlm.causal_lm.baseline import Completion, LeftToRightModel, NoReply
from anchordlm.causal_lm.local import Transformers
from anchordlm.causal_lm.rewriting import answer
from anchordlm.core.canvas import Anchor, Hole, Prompt, Revision, Rollout
from anchordlm.core.decoding import Decoding
from anchordlm.core.task import Task, noise_seed
from anchordlm.denoising import diffusion_of
from anchordlm.denoising.diffusion import Diffusion
from anchordlm.evaluation.metrics import ar_ness
from anchordlm.evaluation.tasks import EnvSpec
from anchordlm.policy.base import Policy
from anchordlm.policy.card import PolicyCard
from anchordlm.policy.loading import load_policy
from anchordlm.policy.proposals import Proposer
from anchordlm.rewards import Status
from anchordlm.rewards.grader import Grade, Grader
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.rollouts.ranking import if_judged, ranking
from anchordlm.rollouts.record_files import Record, Work, saved_records
from anchordlm.utils import distributed
from anchordlm.utils.devices import dtype_name
from anchordlm.utils.logging import bar
from anchordlm.utils.storage import write_lines

GRADED_BY = "graded_by"  # the key under which a saved grade holds the digest of all that it depends on
TOO_LONG = "too long for the context"
_KEPT_IN_A_TRIAL = ("task_id", "anchors", "text", "token_ids")  # all that `regrade` needs of a record


def graded_record(
    task: Task, prompt: Prompt, seed: int, text: str, grade: Grade, no_reply: str | None = None
) -> Record:
    """Return the fields that every record has, filled in for a rollout with no anchor."""
    return {
        "task_id": task.task_id,
        "noise_seed": noise_seed(seed, task),
        "prompt": asdict(prompt) if isinstance(prompt, Hole) else prompt,
        "constraints": list(map(str, task.constraints)),
        "proposal": "",
        "invalid": None,
        "anchors": [],
        "text": text,
        **_grade_fields(grade, no_reply),
    }


def _grade_fields(grade: Grade, no_reply: str | None) -> Record:
    """Flatten a grade. `no_reply` says why there is no text, and the rewards are then those of an empty answer."""
    cause = {}
    if no_reply:
        grade = replace(grade, status=grade.status and Status.NO_REPLY, detail=f"there is no reply ({no_reply})")
        cause = {"no_reply": no_reply}
    return {"passed": grade.passed, "success": grade.success, **asdict(grade), **cause}


def _revision_fields(revision: Revision) -> Record:
    gaps = [gap._asdict() | {"filling": text} for gap, text in zip(revision.gaps, revision.fillings, strict=True)]
    return {"draft": revision.draft, "gaps": gaps}


def too_long_record(task: Task, grader: Grader, seed: int) -> Record:
    """Return the record of a task that the model's context can't hold. It is a failure, and has no costs."""
    (grade,) = grader.grade([task], [[]], [""], [[]])
    costs = dict.fromkeys(("length", "kept", "forward_passes", "flops", "seconds", "peak_memory"))
    return graded_record(task, task.shown, seed, "", grade, TOO_LONG) | costs | {"token_ids": []}


def regrade(records: Sequence[Record], tasks: Mapping[str, Task], grader: Grader) -> list[Record]:
    """Return saved records with the grades that `grader` gives them now. No model is needed.

    A record needs only its `task_id`, `anchors` and `text`. `tasks` holds its task under that id.
    """
    their_tasks = [tasks[record["task_id"]] for record in records]
    anchors = [[Anchor(**anchor) for anchor in record["anchors"]] for record in records]
    texts, token_ids = [record["text"] for record in records], [record.get("token_ids") for record in records]
    grades = grader.grade(their_tasks, anchors, texts, token_ids)
    return [
        record | {"constraints": list(map(str, task.constraints))} | _grade_fields(grade, record.get("no_reply"))
        for record, task, grade in zip(records, their_tasks, grades, strict=True)
    ]


def left_to_right_records(
    baseline: LeftToRightModel, grader: Grader, decoding: Decoding, seed: int, tasks: Sequence[Task]
) -> list[Record]:
    """Have a left-to-right model answer the tasks, and return its graded records."""
    meter = Meter(baseline.source["device"])
    answers = answer(baseline, tasks, decoding, [noise_seed(seed, task) for task in tasks])
    spent = {"seconds": meter.lap() / len(tasks), "peak_memory": meter.peak()}
    spent = {key: value if key in baseline.measured else None for key, value in spent.items()}
    texts, token_ids = [each.output.text for each in answers], [each.output.token_ids for each in answers]
    grades = grader.grade(tasks, [[]] * len(tasks), texts, token_ids)
    records = []
    for task, (prompt, output, passes, flops, tries), grade in zip(tasks, answers, grades, strict=True):
        no_reply = output.cause if isinstance(output, NoReply) else None
        records.append(
            {
                **graded_record(task, prompt, seed, output.text, grade, no_reply),
                "length": output.tokens,
                "kept": output.tokens,
                "token_ids": output.token_ids,
                "forward_passes": passes,
                "flops": flops,
                **({"tries": tries} if tries else {}),
                **spent,
                **baseline.source,
            }
        )
    return records


class Meter:
    """Measures time and peak memory from its creation on.

    Memory is torch's peak on a GPU. On a CPU it is the process's peak, which only Linux reports.
    """

    def __init__(self, device: str | None) -> None:
        self.gpu = device if device and device.startswith("cuda") else None
        if self.gpu:
            torch.cuda.reset_peak_memory_stats(self.gpu)
        self.can_reset = False
        with suppress(OSError):
            self.can_reset = bool(Path("/proc/self/clear_refs").write_text("5"))
        self.mark = perf_counter()

    def lap(self) -> float:
        """Return the seconds since the last lap."""
        start, self.mark = self.mark, perf_counter()
        return self.mark - start

    def peak(self) -> int | None:
        """Return the most bytes held, or None if that is unknown."""
        if self.gpu:
            return torch.cuda.max_memory_allocated(self.gpu)
        high_water = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()) if self.can_reset else None
        return 1024 * int(high_water[1]) if high_water else None


@dataclass(frozen=True, eq=False)
class PolicySpec:
    """A saved policy, whose weights aren't loaded."""

    title: str | None
    folder: Path
    card: PolicyCard

    @property
    def warm_start(self) -> Path:
        """The folder of the same policy before GRPO, which may not exist."""
        return self.folder.with_name("warm_start")


@dataclass(frozen=True)
class ArmRunner:
    """What one arm has to work with, on one backbone and with one seed. An arm finds it in `self.runner`."""

    engine: RolloutEngine
    env: EnvSpec
    tasks: Sequence[Task]  # the held-out tasks that fit the backbone's context
    policy: PolicySpec | None
    seed: int
    file: Path  # where the arm's records are saved
    records_of: Callable[[str], list[Record]]  # gives a built-in arm's records on the same tasks, by the arm's name

    share_out = staticmethod(distributed.share_out)

    @property
    def grader(self) -> Grader:
        assert self.engine.grader is not None
        return self.engine.grader

    @property
    def diffusion(self) -> Diffusion:
        return diffusion_of(self.engine.backbone.codec)

    @property
    def is_revising(self) -> bool:
        """Whether the tasks have drafts, or the policy revises its own."""
        return self.env.has_drafts or bool(self.policy and self.policy.card.revises)

    def load_policy(self, before_grpo: bool = False) -> Policy:
        assert self.policy is not None
        folder, backbone = self.policy.warm_start if before_grpo else self.policy.folder, self.engine.backbone
        return distributed.on_each(partial(load_policy, folder, backbone.device, backbone=backbone))

    def roll_out(
        self,
        engine: RolloutEngine,
        tasks: Sequence[Task],
        proposer: Proposer | None = None,
        borrowed: Mapping[str, Record] | None = None,
        hint: Callable[[Task, Sequence[Anchor]], Task] | None = None,
    ) -> list[Record]:
        """Denoise and grade the tasks, and return their records.

        An arm that takes its anchors from the policy gives the policy's records as `borrowed`, and bears their cost.
        """
        backbone, meter, saved_before = engine.backbone, Meter(str(engine.backbone.device)), engine.seconds_saved
        seeds = [noise_seed(self.seed, task) for task in tasks]
        proposals, rollouts, grades, seconds = engine.run(tasks, seeds, proposer, hint)
        seconds["denoise"] += engine.seconds_saved - saved_before  # a cached rollout reports what it cost to make
        records, peak = [], meter.peak()
        changes = {key: value for key, value in engine.decoding if value != getattr(self.engine.decoding, key)}
        for task, proposal, rollout, grade in zip(tasks, proposals, rollouts, grades, strict=True):
            proposing = seconds["propose"] / len(tasks) if proposal.flops or proposal.rollout else 0.0
            costs: Record = {
                "policy_flops": proposal.flops,
                "policy_seconds": proposing + proposal.seconds,
                "policy_passes": proposal.passes,
                "peak_memory": peak,
            }
            if borrowed:
                costs = {key: borrowed[task.task_id].get(key, cost) for key, cost in costs.items()}
            prompt = backbone.codec.prompt(hint(task, proposal.anchors) if hint else task)
            records.append(
                {
                    **graded_record(task, prompt, self.seed, rollout.text, grade),
                    "proposal": proposal.text,
                    "invalid": proposal.invalid,
                    "guess": proposal.guess,
                    **self._canvas_fields(rollout, isinstance(prompt, Hole)),
                    **costs,
                    "flops": rollout.flops + costs["policy_flops"],
                    "seconds": seconds["denoise"] / len(tasks) + costs["policy_seconds"],
                    "forward_passes": rollout.forward_passes + costs["policy_passes"],
                    "revision": backbone.revision,
                    "device": str(backbone.device),
                    "dtype": dtype_name(backbone.dtype),
                    **({"decoding_changes": changes} if changes else {}),
                }
            )
        return records

    def _canvas_fields(self, rollout: Rollout, is_hole: bool) -> Record:
        codec = self.engine.backbone.codec
        pieces, kept = codec.pieces(rollout.token_ids, is_hole), codec.kept(rollout.token_ids)
        return {
            "anchors": [asdict(anchor) for anchor in rollout.anchors],
            **({"cut_off": [asdict(anchor) for anchor in rollout.cut_off]} if rollout.cut_off else {}),
            **({"revisions": list(map(_revision_fields, rollout.revisions))} if rollout.revisions else {}),
            **({"tries": rollout.tries} if rollout.tries else {}),
            "length": len(pieces),
            "kept": kept,
            "tokens": pieces,
            "token_ids": rollout.token_ids[:kept],
            "set_at": rollout.set_at,
            "score": rollout.score,
            "ar_ness": ar_ness(rollout.set_at[:kept]),
        }

    def load_base_model(self) -> Work:
        """Load the policy's base model, and return a function from tasks to the records of its own answers."""
        assert self.policy is not None
        backbone = self.engine.backbone
        baseline = Transformers(self.policy.card.base_model, None, backbone.device, backbone.dtype)
        baseline.measured = ("seconds",)  # peak memory would include the backbone
        return partial(left_to_right_records, baseline, self.grader, self.engine.decoding, self.seed)

    def grade_guesses(self, tasks: Sequence[Task], policy_records: Mapping[str, Record]) -> list[Record]:
        """Return records that take the policy's guess at each hole as the whole answer."""
        codec = self.engine.backbone.codec
        guesses = [Completion(*policy_records[task.task_id]["guess"]) for task in tasks]
        encoded = [codec.encode(guess.text) for guess in guesses]
        grades = self.grader.grade(tasks, [[]] * len(tasks), [guess.text for guess in guesses], encoded)
        return [
            graded_record(task, codec.prompt(task), self.seed, guess.text, grade)
            | {"length": guess.tokens, "kept": guess.tokens, "forward_passes": 0, "flops": guess.flops}
            | {key: policy_records[task.task_id][key] for key in ("revision", "device", "dtype")}
            | {"seconds": None, "peak_memory": None, "token_ids": token_ids}
            for task, guess, token_ids, grade in zip(tasks, guesses, encoded, grades, strict=True)
        ]

    def best_on_validation(
        self, arm: str, key: str, candidates: Sequence[Record], run: Callable[[Record, Sequence[Task]], list[Record]]
    ) -> Record | None:
        """Try each candidate with `run` on validation tasks, and return the best, or None if there is no candidate.

        Each trial is saved as it finishes, with its candidate under `key`. A stopped search goes on from there.
        """
        path = search_file(self.file)
        trials = distributed.saved_lines(path)
        if trials and saved_records(self.file):
            candidates = candidates[: len(trials)]  # a release may add candidates, but saved rollouts fix the choice
        with bar(f"tuning {arm}", len(candidates), len(trials)) as progress:
            for candidate in candidates[len(trials) :]:
                records = distributed.share_out(partial(run, candidate), self.env.tuning_tasks)
                trials.append({key: candidate} | _trial_fields(records, self.env, self.grader))
                distributed.on_main(partial(write_lines, path, trials))
                progress.update()
        best = best_trial(trials)
        return None if best is None else trials[best][key]


def search_file(records_file: Path) -> Path:
    """Return where a tuned arm saves its trials, one for each candidate."""
    return records_file.with_stem(f"{records_file.stem}_search")


def best_trial(trials: Sequence[Record]) -> int | None:
    """Return the index of the trial with the most successes. The reward breaks ties, and then the earlier one wins.

    Two trials are compared on the tasks that both have a value for.
    """
    trials, rank = migrations.with_task_values(trials), ranking("successes", "reward")
    return max(range(len(trials)), key=lambda index: rank(trials[index]), default=None)


def regrade_trial(env: EnvSpec, grader: Grader, trial: Record) -> Record:
    """Return a saved trial with the scores that `grader` gives its rollouts now."""
    if trial[GRADED_BY] == env.graded_by(grader, "validation"):
        return trial
    tasks = {task.task_id: task for task in env.splits.validation}
    records = distributed.share_out(lambda rollouts: regrade(rollouts, tasks, grader), trial["rollouts"])
    return trial | _trial_fields(records, env, grader)


def _trial_fields(records: Sequence[Record], env: EnvSpec, grader: Grader) -> Record:
    successes = [if_judged(record["status"], record["success"]) for record in records]
    by_task = {"successes": successes, "reward": [record["reward"] for record in records]}
    totals = {name: sum(filter(None, values)) for name, values in by_task.items()}
    rollouts = [{key: record[key] for key in _KEPT_IN_A_TRIAL if key in record} for record in records]
    return totals | {"by_task": by_task, "rollouts": rollouts, GRADED_BY: env.graded_by(grader, "validation")}
