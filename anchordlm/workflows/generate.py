"""Denoise a user's prompts for `anchordlm generate`: one prompt, or a file of them in batches that can resume."""

import fcntl
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from anchordlm.backbones.loading import load_backbone
from anchordlm.backbones.spec import describe
from anchordlm.core.canvas import HOLE, Anchor, Hole, Prompt, Rollout
from anchordlm.core.chat import with_system_prompt
from anchordlm.core.decoding import Decoding
from anchordlm.core.fingerprint import fingerprint
from anchordlm.core.task import PYTHON_KINDS, TEXT, Constraint, Task
from anchordlm.denoising import diffusion_of
from anchordlm.denoising.sampler import check_decoding
from anchordlm.envs.user_data import Texts, UserRecord
from anchordlm.envs.user_tasks import read_prompts
from anchordlm.policy.base import Policy, PromptCheck
from anchordlm.policy.card import describe_own_backbone, read_policy_card
from anchordlm.policy.loading import check_fit, find_policy, load_policy, prompt_checker
from anchordlm.policy.proposals import Proposal
from anchordlm.policy.reviser.policy import check_can_revise
from anchordlm.rewards.execution import require_sandbox
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.utils.devices import float32_on_cpu
from anchordlm.utils.digests import derive_seed, digest
from anchordlm.utils.errors import InputError
from anchordlm.utils.hub import model_digests
from anchordlm.utils.logging import bar
from anchordlm.utils.plugins import code_of
from anchordlm.utils.storage import writing
from anchordlm.utils.validation import Settings, validate

_ID_FIELDS = ("id", "task_id")  # copied from an input row to its output


@dataclass(frozen=True)
class Request:
    """The command's settings, which apply to every prompt."""

    decoding: Decoding
    backbone: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # for load_backbone
    policy: str | None = None
    anchors: Sequence[Anchor] = ()
    system: str | None = None
    any_length: bool = False
    complete: bool = False  # also give the whole text, with its hole filled
    seed: int = 0


class _DraftRecord(Settings):
    """The fields of a row that only a reviser reads."""

    draft: str | None = None
    examples: Texts = Field(default_factory=list)
    setup: str = ""


class Row(NamedTuple):
    prompt: Prompt
    anchors: tuple[Anchor, ...]
    ids: dict[str, Any]
    task: Task | None = None  # for a reviser or a composer, which read more than the prompt


class Generator:
    """Checks and denoises prompts. Building one reads only small files, and the weights load at the first `run`."""

    def __init__(self, request: Request) -> None:
        if request.policy and request.anchors:
            raise InputError("Give --policy or --anchor, not both.")
        self.request = request
        self.folder = find_policy(request.policy) if request.policy else None
        self.card = card = read_policy_card(self.folder) if self.folder else None
        self.options: dict[str, Any] = request.options
        if card:
            card.check_base_model()
        if request.backbone:
            self.name = request.backbone
            if card and card.is_for(self.name):
                self.options = card.backbone_options | self.options
            self.spec = describe(self.name, *map(self.options.get, ("family", "adapter", "chat")))
        elif card:
            self.name, self.options = card.backbone, card.backbone_options | self.options
            self.spec = describe_own_backbone(card, self.options, "--backbone")
        else:
            raise InputError("Name a model with --backbone, or a trained policy with --policy.")
        self._check_policy_prompt: PromptCheck | None = None
        if self.folder and card:
            check_fit(self.folder, card, self.spec.config)
            self._check_policy_prompt = prompt_checker(self.folder, card)
        self.codec, defaults = self.spec.codec, self.spec.decoding
        if card and card.revises:
            check_can_revise(self.codec)
        trained_with = diffusion_of(self.codec).adapt_decoding(card.decoding if card else defaults, defaults)
        self.decoding = request.decoding.over(trained_with).over(defaults)
        check_decoding(self.decoding, self.codec, self.spec.is_decoder)

    def row(self, prompt: Prompt, fields: dict[str, Any] | None = None) -> Row:
        """Apply the request to a prompt and the other fields of its row, and raise if they can't be run."""
        given = {key: value for key, value in (fields or {}).items() if value not in (None, "", [])}
        constraints, anchors = _constraints(prompt, given), _parse_anchors((fields or {}).get("anchors", []))
        ids = {key: fields[key] for key in _ID_FIELDS if key in fields} if fields else {}
        request, texts = self.request, [given.get("constraints"), given.get("draft")]
        if re.search(r"[\ud800-\udfff]", json.dumps([prompt, *texts], ensure_ascii=False, default=vars)):
            raise InputError("The prompt holds half of a surrogate pair, which isn't text. Save it as UTF-8.")
        if anchors and (request.policy or request.anchors):
            raise InputError("The row has anchors of its own. Remove them, or leave out --policy and --anchor.")
        if request.system is not None:
            if isinstance(prompt, Hole):
                raise InputError("A hole has no chat template, so it takes no --system. Put that text before the hole.")
            prompt = with_system_prompt(prompt, request.system)
        if isinstance(prompt, Hole) and request.any_length:
            prompt = replace(prompt, length=prompt.length or "auto")
        stated = _as_task(prompt, constraints)
        shown = stated.shown if constraints else prompt
        length = self.codec.canvas(shown, self.decoding.length).length
        pinned = tuple(anchors or request.anchors)
        self.codec.pin(pinned, length)
        self.decoding.check_steps(length)
        if self._check_policy_prompt:
            self._check_policy_prompt(shown, self.decoding.length)
        return Row(shown, pinned, json.loads(json.dumps(ids, default=str)), self._task(stated, given))

    def _task(self, task: Task, given: dict[str, Any]) -> Task | None:
        """Return what a composer or a reviser is given of a row. Other policies get only its prompt."""
        if self.card and self.card.composer:
            if not task.constraints:
                raise InputError(
                    "A composer pins what a row's `constraints` require, and this prompt has none. Give --input a file "
                    'with rows such as {"prompt": "Write a sentence.", "constraints": ["use phrase dog"]}.'
                )
            return task
        if not (self.card and (settings := self.card.reviser)):
            return None
        record = validate(_DraftRecord, {key: given[key] for key in _DraftRecord.model_fields if key in given})
        task = replace(task, language=settings.language or TEXT, **record.model_dump())
        if record.draft and isinstance(task.prompt, str) and not task.hole:  # as the env repair lays a draft out
            task = replace(task, prompt=task.prompt.rstrip() + "\n")
        check_can_revise(self.codec, [task], settings.menu or ())
        require_sandbox([replace(task, tests=task.examples)])
        return task

    def run(self, rows: Sequence[Row], first: int = 0) -> list[tuple[Proposal, Rollout]]:
        """Denoise a batch that starts at row number `first`. Each row's noise depends on its number."""
        engine, policy = self._loaded
        numbered = list(enumerate(rows, first))
        seeds = [derive_seed(self.request.seed, number) for number, _ in numbered]
        tasks = [replace(row.task, task_id=str(number)) if row.task else row.prompt for number, row in numbered]
        proposer = engine.policy_proposer(policy) if policy else lambda _: [Proposal("", row.anchors) for row in rows]
        proposals, rollouts, _, _ = engine.run(tasks, seeds, proposer)
        return list(zip(proposals, rollouts, strict=True))

    @cached_property
    def identity(self) -> str:
        """A digest of all that a row's output depends on, besides the row."""
        models = model_digests(self.name, self.options.get("adapter"), self.folder)
        options = {key: value for key, value in self.options.items() if key != "adapter"}
        plugins = {*(self.card.plugins if self.card else ()), self.options.get("family", "")}
        code = [code_of(name) for name in sorted(plugins) if ":" in name]
        decoding = self.decoding.model_dump() if self.card and self.card.revises else self.decoding.without_tries()
        return digest([models, options, decoding, self.request.seed, self.request.complete, *code])

    @cached_property
    def _loaded(self) -> tuple[RolloutEngine, Policy | None]:
        backbone = load_backbone(self.name, revision=self.spec.revision, **self.options)
        engine = RolloutEngine(backbone, self.decoding, seed=self.request.seed)
        if not (self.folder and self.card):
            return engine, None
        with float32_on_cpu(self.options.get("dtype") == "float32"):
            return replace(engine, limits=self.card.limits), load_policy(self.folder, backbone=self.name)


def read_rows(generator: Generator, data: str) -> list[Row]:
    """Read and check every row of a file of prompts."""
    rows = []
    for where, prompt, fields in read_prompts(data):
        try:
            rows.append(generator.row(prompt, fields))
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
    if not rows:
        raise InputError(f"{data} holds no prompts.")
    return rows


def _constraints(prompt: Prompt, given: dict[str, Any]) -> tuple[Constraint, ...]:
    """Return a row's constraints. Refuse a field that can't have the effect it asks for."""
    if "anchor" in given:
        raise InputError("A row's anchors go in `anchors`. Rename the field `anchor`.")
    if "length" in given and not isinstance(prompt, Hole):
        raise InputError("Only a hole has a `length` of its own. Rename that field, and give length=N for all rows.")
    record = {"task_id": "row", "prompt": HOLE, "constraints": given.get("constraints", [])}
    return tuple(map(Constraint.parse, validate(UserRecord, record).constraints))


def _as_task(prompt: Prompt, constraints: tuple[Constraint, ...]) -> Task:
    if isinstance(prompt, Hole):
        return Task("row", HOLE, constraints=constraints, hole=prompt, language=TEXT)
    is_python = any(constraint.kind in PYTHON_KINDS for constraint in constraints)
    return Task("row", prompt, constraints=constraints, language="python" if is_python else TEXT)


def _parse_anchors(given: Any) -> list[Anchor]:
    try:
        return [Anchor(**anchor) for anchor in (json.loads(given) if isinstance(given, str) else given)]
    except (TypeError, ValueError):
        raise InputError(f'anchors must look like [{{"text": "while", "position": 12}}], not {given!r:.80}.') from None


def outputs(generator: Generator, rows: Sequence[Row], batch_size: int, done: int = 0) -> Iterator[dict[str, Any]]:
    """Yield a line for each row after the first `done`. Batches start where they would in an unbroken run."""
    if done == len(rows):
        return
    with bar("generate", len(rows), done) as progress:
        for start in range(done - done % batch_size, len(rows), batch_size):
            batch = rows[start : start + batch_size]
            results = list(zip(batch, generator.run(batch, start), strict=True))
            for row, (_, rollout) in results[max(0, done - start) :]:
                line = row.ids | {"text": rollout.text, "anchors": list(map(asdict, rollout.anchors))}
                if rollout.cut_off:
                    line["cut_off"] = list(map(asdict, rollout.cut_off))
                if generator.request.complete and isinstance(row.prompt, Hole):
                    line["completed"] = row.prompt.prefix + rollout.text + row.prompt.suffix
                yield line
                progress.update()


def save_outputs(generator: Generator, rows: Sequence[Row], batch_size: int, out: Path) -> None:
    """Write the outputs to `out`, resuming after its lines. Each line's `key` ties it to its row and the settings."""
    # Saved files hold keys made from exactly this text, so it must not change.
    texts = (f"Row(prompt={row.prompt!a}, anchors={row.anchors!a}, ids={row.ids!a})" for row in rows)
    tasks = ([fingerprint([row.task])] if row.task else [] for row in rows)
    keys = [digest([generator.identity, text.encode(), *task]) for text, task in zip(texts, tasks, strict=True)]
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("a", encoding="utf-8", buffering=1) as file:
            try:  # the file itself is locked, so that a link to it counts too, and nothing is left beside it
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"Another process is writing {out}. Wait for it, or choose another --out.") from None
            saved = _saved_lines(out, keys)
            file.truncate(sum(map(len, saved)))
            for key, line in zip(keys[len(saved) :], outputs(generator, rows, batch_size, len(saved)), strict=True):
                file.write(json.dumps({"key": key} | line) + "\n")


def _saved_lines(out: Path, keys: Sequence[str]) -> list[bytes]:
    """Return the whole lines that an earlier attempt wrote, and refuse a file that holds anything else."""
    saved = out.read_bytes().splitlines(keepends=True)
    starts = [json.dumps({"key": key})[:-1].encode() for key in keys]
    are_ours = all(start.startswith(line[: len(start)]) for line, start in zip(saved, starts, strict=False))
    if len(saved) > len(keys) or not are_ours:
        raise InputError(
            f"{out} holds something else, not these prompts' outputs with these settings. Name a new file."
        )
    return [line for line in saved if line.endswith(b"\n")]
