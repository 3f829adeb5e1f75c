"""Ways to revise a draft that learn nothing. They run in the reviser's own loop, with its tries and its view."""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from math import log

from anchordlm.core.canvas import Gap, Revision, Rollout
from anchordlm.core.decoding import Decoding
from anchordlm.core.task import Task
from anchordlm.denoising.drafts import Draft, denoise_gaps
from anchordlm.envs import mutations
from anchordlm.policy.base import Context
from anchordlm.policy.menu import faults
from anchordlm.policy.proposals import Proposal
from anchordlm.policy.reviser.attempts import (
    Attempt,
    Choice,
    Edit,
    Version,
    first_versions,
    lay_out,
    run_attempts,
    tried_versions,
)
from anchordlm.policy.reviser.features import DraftFacts
from anchordlm.policy.reviser.network import FAULT_WEIGHT, TRY_WEIGHT
from anchordlm.policy.reviser.policy import check_can_revise
from anchordlm.policy.reviser.spans import lexemes
from anchordlm.policy.reviser.view import DraftLines
from anchordlm.utils.digests import derive_seed

Ranked = list[tuple[float, Edit]]  # written edits with their scores; the highest is tried first
Gaps = Callable[[DraftLines, Draft, random.Random], Iterator[Gap]]  # draws gaps for the backbone to write

_DRAWS = 500  # of a random gap, so that a short draft's few gaps come to an end
_DEFINITION = re.compile(r"(?ms)^[ \t]*(?:async )?def (\w+).*?:[ \t]*(?:#[^\n]*)?\r?\n")


def is_sound(version: Version) -> bool:
    """Tell whether a draft passes all that a reviser may check: its examples, its constraints and lint."""
    return version.is_accepted or "keeps_sound" in DraftFacts(DraftLines(version)).of_keeping()


def draft_costs(context: Context, tasks: Sequence[Task]) -> list[tuple[int, bool]]:
    """Return the passes that each task's first draft takes, and whether it is faulty."""
    check_can_revise(context.backbone.codec)
    return [(draft.rollout.forward_passes, not is_sound(draft)) for draft in first_versions(context, tasks)]


def _search(context: Context, drafts: Sequence[Version], offer: Callable[[Attempt], Ranked]) -> list[Proposal]:
    """Try edits from the highest score down. `offer` is asked for more whenever an attempt has a new best draft."""
    attempts = list(map(Attempt.start, drafts))
    waiting: dict[Attempt, list[tuple[float, Version, Edit]]] = defaultdict(list)
    asked = set()

    def choose(attempt: Attempt) -> Choice:
        if is_sound(best := attempt.best):
            return best, Edit()
        if best not in asked:
            asked.add(best)
            waiting[attempt] += [(score, best, edit) for score, edit in reversed(offer(attempt))]
            waiting[attempt].sort(key=lambda each: each[0])
        return waiting[attempt].pop()[1:] if waiting[attempt] else (best, Edit())

    run_attempts(context, attempts, lambda live: list(map(choose, live)))
    return [attempt.proposal for attempt in attempts]


def _rank(draft: Version, written: Sequence[tuple[Gap, str, float]]) -> Ranked:
    """Score the distinct programs that some fillings give, by the backbone's log-probability and by lint."""
    facts = DraftFacts(lines := DraftLines(draft))
    ranked, seen = [], {None, lines.key(draft.text)}
    for gap, filling, score in sorted(written, key=lambda each: -each[2]):
        text = Revision(draft.text, (gap,), (filling,)).text
        if (key := lines.key(text)) not in seen:
            seen.add(key)
            ranked.append((score - FAULT_WEIGHT * sum(facts.faults_of(text).values()), Edit((gap,), (filling,))))
    return ranked


def _line_weight(lines: DraftLines, number: int) -> float:
    return lines.suspicion(number) + any(failure.error_line == number for failure in lines.failures)


# Gaps that the backbone writes.


def write_gaps(
    context: Context, gaps: Gaps, passes: float, decoding: Decoding, tasks: Sequence[Task]
) -> list[Proposal]:
    """Have the backbone write gaps in each faulty draft until it has spent `passes`, and try the best in turn."""
    drafts = first_versions(context, tasks)
    laid_out = {draft: lay_out(context, draft.task, draft.text) for draft in drafts if not is_sound(draft)}
    streams = {
        draft: gaps(DraftLines(draft), tokens, random.Random(context.noise(draft.task)))
        for draft, tokens in laid_out.items()
    }
    made: dict[Version, list[Rollout]] = defaultdict(list)
    while rows := {draft: gap for draft, stream in streams.items() if (gap := next(stream, None))}:
        seeds = [derive_seed(context.noise(draft.task), len(made[draft])) for draft in rows]
        opened = [(laid_out[draft], [gap]) for draft, gap in rows.items()]
        written = denoise_gaps(context.backbone, opened, decoding, seeds, context.cache)
        for draft, rollout in zip(rows, written, strict=True):
            made[draft].append(rollout)
            if sum(each.forward_passes for each in made[draft]) >= passes:
                del streams[draft]

    def offer(attempt: Attempt) -> Ranked:
        rollouts = made[attempt.best]  # none for a later draft, since the passes are spent
        attempt.pay(sum(each.forward_passes for each in rollouts), sum(each.flops for each in rollouts))
        written = [(each.revisions[0].gaps[0], each.revisions[0].fillings[0], each.score) for each in rollouts]
        return _rank(attempt.best, written)

    return _search(context, drafts, offer)


def random_gaps(span: int | str, length: int) -> Gaps:
    """Draw distinct gaps on the editable lines, more often on those that the try points to.

    A gap takes up to `span` words and signs, a whole `line`, or the `tail` of a response of `length` tokens.
    """

    def draw(lines: DraftLines, draft: Draft, rng: random.Random) -> Gap:
        weights = [len(line) * (0.1 + _line_weight(lines, number)) for number, line in lines.editable.items()]
        (line,) = rng.choices(list(lines.editable.values()), weights)
        first = 0 if span == "line" else rng.randrange(len(line))
        start = line[first - 1].end if first else line[0].start  # tokenizers join a space to the word after it
        if span == "tail":
            return _tail(draft, start, length)
        end = line[first : first + rng.randint(1, span) if isinstance(span, int) else None][-1].end
        change = rng.choice((0, 0, 0, 0, -2, -1, 1, 2))
        return Gap(start, end, max(1, len(draft.tokens(start, end)) + change))

    def gaps(lines: DraftLines, draft: Draft, rng: random.Random) -> Iterator[Gap]:
        seen = set()
        for _ in range(_DRAWS):
            if (gap := draw(lines, draft, rng) if lines.editable else _tail(draft, 0, length)) not in seen:
                seen.add(gap)
                yield gap

    return gaps


def bodies(lines: DraftLines, draft: Draft, rng: random.Random) -> Iterator[Gap]:
    """Yield the gap after the tested function's docstring: first at its own length, and then at others near that."""
    gap = _tail(draft, body_start(lines.task, lines.text), 0)
    yield gap
    for _ in range(_DRAWS):
        yield gap._replace(length=max(1, round(gap.length * rng.uniform(0.8, 1.3))))


def body_start(task: Task, text: str) -> int:
    """Return where the tested function goes on after its docstring or, if it has none, after its signature."""
    if not (headers := list(_DEFINITION.finditer(text))):
        return 0
    called = set(re.findall(r"\w+", " ".join([*task.examples, task.harness])))
    header = next((each for each in reversed(headers) if each[1] in called), headers[-1])
    end = next((each.start() for each in headers if each.start() > header.start()), len(text))
    for lexeme in lexemes(text[header.end() : end]):
        if lexeme.kind == "comment" and not lexeme.text.startswith("#"):
            return text.find("\n", header.end() + lexeme.end) + 1 or len(text)
    return header.end()


def _tail(draft: Draft, start: int, length: int) -> Gap:
    """Return the gap from `start` to the end, with room for all that it replaces, and for a response of `length`."""
    replaced = len(draft.tokens(start, len(draft.text))) if draft.text else 0
    spare = 0 if draft.frame.is_hole else max(0, length - len(draft.ids))
    return Gap(start, len(draft.text), max(1, replaced + spare))


# Whole samples.


def resample(context: Context, temperature: float, tasks: Sequence[Task]) -> list[Proposal]:
    """Write each answer again at `temperature` until one is sound. Each try gives one more sample its chance."""
    attempts = list(map(Attempt.start, first_versions(context, tasks)))
    decoding = context.decoding.model_copy(update={"temperature": temperature})

    def choose(live: Sequence[Attempt]) -> list[Choice]:
        edits, faulty = dict.fromkeys(live, Edit()), [each for each in live if not is_sound(each.best)]
        drafts = [lay_out(context, each.task, each.best.text) for each in faulty]
        rows = [(draft, [_tail(draft, 0, decoding.length)]) for draft in drafts]
        seeds = [derive_seed(context.noise(each.task), len(each.choices)) for each in faulty]
        samples = denoise_gaps(context.backbone, rows, decoding, seeds, context.cache)
        for attempt, sample in zip(faulty, samples, strict=True):
            attempt.pay(sample.forward_passes, sample.flops)
            edits[attempt] = Edit(*sample.revisions[0][1:])
        return [(attempt.best, edit) for attempt, edit in edits.items()]

    run_attempts(context, attempts, choose)
    return [attempt.proposal for attempt in attempts]


def try_samples(context: Context, tasks: Sequence[Task], samples: Sequence[Sequence[Rollout]]) -> list[Proposal]:
    """Take each task's first sample as its draft, and try the others in turn if that fails."""
    drafts = tried_versions(tasks, [group[0] for group in samples])
    written = {
        draft: [(Gap(0, len(draft.text), len(each.token_ids)), each.text, each.score) for each in group[1:]]
        for draft, group in zip(drafts, samples, strict=True)
    }
    return _search(context, drafts, lambda attempt: _rank(attempt.best, written.get(attempt.best, [])))


# Mutations, with no model.


def mutate(
    context: Context, by_try: bool, by_lint: bool, kinds: Mapping[str, float], tasks: Sequence[Task]
) -> list[Proposal]:
    """Try each draft's mutations, ordered by the try's suspicion, by lint and by `kinds`, and otherwise at random."""

    def offer(attempt: Attempt) -> Ranked:
        lines, ranked = DraftLines(attempt.best), []
        rng = random.Random(context.noise(attempt.task))
        for mutation, new_faults in _linted_mutations(lines.text):
            start, end = mutation.span
            score = kinds.get(mutation.kind, 0) - by_lint * FAULT_WEIGHT * new_faults + 0.1 * rng.random()
            if by_try:  # an insertion belongs to the line before it too
                numbers = range(lines.number(max(0, start - (start == end))), lines.number(max(start, end - 1)) + 1)
                score += TRY_WEIGHT * max(_line_weight(lines, number) for number in numbers)
            length = len(context.backbone.codec.encode(mutation.new))
            ranked.append((score, Edit((Gap(start, end, length),), (mutation.new,))))
        return ranked

    return _search(context, first_versions(context, tasks), offer)


@lru_cache(maxsize=1024)
def _linted_mutations(text: str) -> list[tuple[mutations.Edit, int]]:
    """List the mutations that compile, each with how many more faults it has than the text."""
    before, linted = sum(faults(text).values()), ((edit, faults(edit.apply(text))) for edit in mutations.edits(text))
    return [(edit, sum(found.values()) - before) for edit, found in linted if not found["syntax_error"]]


def repair_rates(tasks: Sequence[Task]) -> dict[str, float]:
    """Return for each kind of mutation the log of how often one turns a task's draft into its reference.

    A kind that was seldom seen stays near the rate of all kinds together.
    """
    offered, repaired = Counter[str](), Counter[str]()
    for task in tasks:
        for edit in mutations.edits(task.draft) if task.draft and task.reference else ():
            offered[edit.kind] += 1
            repaired[edit.kind] += edit.apply(task.draft or "") == task.reference
    if not repaired.total():
        return {}
    prior = offered.total() / repaired.total()
    return {kind: log((repaired[kind] + 1) / (offered[kind] + prior)) for kind in mutations.FAMILY_OF}
