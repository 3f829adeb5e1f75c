"""The sources of a scorer's candidates, and the view of a prompt that each is given."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from pydantic import PositiveInt, create_model

from anchordlm.backbones.backbone import Backbone
from anchordlm.core.anchor_settings import AnchorLimits, Template, anchors_of
from anchordlm.core.canvas import Anchor, Canvas, Hole, Prompt, Rollout, canvas_lengths
from anchordlm.core.decoding import Decoding
from anchordlm.core.task import Constraint
from anchordlm.denoising.diffusion import Start
from anchordlm.denoising.first_passes import TokenLogProbs, token_log_probs
from anchordlm.policy.guesses import Guesses, surprising_spans
from anchordlm.policy.proposals import Candidate
from anchordlm.policy.settings import SourceSettings
from anchordlm.policy.shared_passes import ForwardStats, SharedPasses, best_length
from anchordlm.utils.digests import digest, named_files
from anchordlm.utils.errors import InputError
from anchordlm.utils.plugins import check_name, code_of, import_object
from anchordlm.utils.validation import Settings, as_fields, validate

_GUESSES = 4
_KEYWORDS = {"comprehension": "for", "loop": "for", "recursion": ""}  # for a construct that isn't its own keyword
_FORMAT_OPENINGS = {"boxed": "\\boxed{", "hashes": "####", "sentence": "The answer is", "tags": "<answer>"}


class PromptView:
    """The first argument of a scorer's source of candidates. It holds a prompt, and can run the backbone on it.

    A source is a function that takes a view and its own options, and returns `Candidate`s. Those that break the limits
    are left off the menu. The view holds no reference and no tests. Its passes count in the policy's cost.

    Attributes:
        prompt: What the backbone is shown.
        constraints: The task's constraints.
        lengths: The possible numbers of tokens to fill. Only a hole of unknown length has several.
        limits: How many anchors a candidate may have, and how long each may be.
        codec: The backbone's codec, with `encode` and `decode`.
        guesses: The guesses of the policy's causal LM, if it has one and the prompt is a hole.
    """

    def __init__(
        self,
        backbone: Backbone,
        prompt: Prompt,
        constraints: Sequence[Constraint],
        decoding: Decoding,
        limits: AnchorLimits,
        guesses: Guesses | None,
        passes: SharedPasses | None = None,
        shortlist: Container[int] = (),
    ) -> None:
        self.prompt, self.constraints, self.limits, self.codec = prompt, constraints, limits, backbone.codec
        allowed = canvas_lengths(prompt, decoding.length)
        self.lengths = [length for length in allowed if length in shortlist] or allowed
        self.guesses = guesses
        self.flops, self.passes = guesses.flops if guesses else 0, 0
        self._backbone, self._decoding = backbone, decoding
        self._longest = backbone.codec.canvas(prompt, decoding.length)
        self._shared = passes or SharedPasses(backbone)
        self._shared.add_prompt(prompt, [self._canvas(length) for length in self.lengths])
        self._paid: set[Start] = set()
        self._log_probs: dict[Canvas, list[TokenLogProbs]] = defaultdict(list)

    @cached_property
    def confidences(self) -> dict[int, float]:
        """For each possible length, the mean probability of the backbone's top tokens when all are masked."""
        self.forward_stats([Candidate(length=length) for length in self.lengths])
        return self._shared.confidences[self.prompt]

    @cached_property
    def length(self) -> int:
        """The length that the sampler would choose among `lengths`."""
        return best_length(self.confidences)

    def starts(self, candidates: Sequence[Candidate]) -> list[Start]:
        """Return each candidate's canvas, with its anchors pinned."""
        canvases = [self._canvas(candidate.length) for candidate in candidates]
        return [
            (canvas, self.codec.pin(candidate.anchors, canvas.length))
            for canvas, candidate in zip(canvases, candidates, strict=True)
        ]

    def forward_stats(self, candidates: Sequence[Candidate]) -> list[ForwardStats]:
        """Run the backbone once on each candidate's canvas, with its anchors pinned. No pass is made twice."""
        starts = self.starts(candidates)
        for canvas, _ in set(starts) - self._paid:
            self.flops += self._backbone.cost.forward(canvas.size, canvas.size, canvas.length)
            self.passes += 1
        self._paid.update(starts)
        return self._shared.stats(starts)

    def token_log_probs(self, span: list[int], length: int | None = None) -> TokenLogProbs:
        """Return the log-probabilities of the span's tokens, at every position of the empty canvas."""
        self.forward_stats([Candidate(length=length)])
        canvas = self._canvas(length)
        tables = self._log_probs[canvas]
        for table in tables:
            if table.columns.keys() >= set(span):
                return table
        tables.append(token_log_probs(self._backbone, [canvas], [[span]], None, self._shared.empty_states)[canvas])
        return tables[-1]

    def places(self, text: str, count: int = 1) -> list[Anchor]:
        """Return the text as an anchor at each of the `count` positions where the backbone finds it likeliest."""
        if not (ids := self.codec.encode(text)):
            return []
        table = self.token_log_probs(ids).of(ids)
        chances = {place: table.diagonal(-place).sum().item() for place in range(len(table) - len(ids) + 1)}
        return [Anchor(text, place) for place in sorted(chances, key=lambda place: -chances[place])[:count]]

    def draft(self, steps: int | None = None) -> Rollout:
        """Return the backbone's answer with no anchor, at temperature 0."""
        changes = {"steps": steps or self._decoding.steps, "temperature": 0.0}
        self.forward_stats([Candidate()])  # it has the length that the sampler would choose
        rollout = self._shared.drafts(self._decoding.model_copy(update=changes))[self.prompt]
        self.flops, self.passes = self.flops + rollout.flops, self.passes + rollout.forward_passes
        return rollout

    def _canvas(self, length: int | None) -> Canvas:
        return replace(self._longest, length=length or self.length)


Source = Callable[[PromptView], Iterable[Candidate]]


def lengths(view: PromptView) -> Iterator[Candidate]:
    """Offer "no anchor" at each length that a hole may have, so that the scorer chooses the length."""
    return (Candidate(length=length) for length in view.lengths)


def guesses(view: PromptView, count: PositiveInt = _GUESSES) -> Iterator[Candidate]:
    """Offer anchors from the texts that `policy.model` guesses for a hole.

    Each candidate gives the hole the length of one guess, and pins the spans of it that the backbone least expects.

    Args:
        count: How many guesses to offer.
    """
    if not view.guesses:
        return
    for text, log_prob in view.guesses.best(count):
        ids = view.codec.encode(text)
        predicted = view.token_log_probs(ids, len(ids))
        anchors = surprising_spans(ids, predicted.best - predicted.of(ids).diagonal(), view.codec, view.limits)
        yield Candidate(anchors, len(ids), log_prob)


def tokens(view: PromptView, count: PositiveInt = 4) -> Iterator[Candidate]:
    """Offer single tokens that the backbone ranks second or third. It would write its first choices anyway.

    Args:
        count: How many tokens to offer, likeliest first.
    """
    (stats,) = view.forward_stats([Candidate()])
    others, width = stats.tokens[:, 1:].flatten().tolist(), stats.tokens.shape[1] - 1
    ranked = stats.probabilities[:, 1:].flatten().argsort(descending=True, stable=True).tolist()
    for index in [index for index in ranked if others[index] not in view.codec.special_ids][:count]:
        yield Candidate([Anchor(view.codec.continuation([others[index]]), index // width)])


def drafts(view: PromptView, count: PositiveInt = 4, steps: PositiveInt | None = None) -> Iterator[Candidate]:
    """Offer evenly spaced spans of the backbone's own answer. This costs one more rollout.

    Args:
        count: How many spans to offer.
        steps: The denoising steps for that answer. The default is `decoding.steps`.
    """
    ids = view.draft(steps).token_ids
    ids = [token for token in view.codec.written(ids) if token not in view.codec.end_ids]
    size = min(view.limits.max_tokens, len(ids))
    for start in sorted({(len(ids) - size) * index // max(1, count - 1) for index in range(count)}):
        yield Candidate([Anchor(view.codec.continuation(ids[start : start + size]), start)])


def constraints(view: PromptView, places: PositiveInt = 2) -> Iterator[Candidate]:
    """Offer the text that each `use` constraint requires. To pin several such texts at once, use a composer.

    Args:
        places: How many of each text's likeliest positions to offer.
    """
    for text in filter(None, map(required_text, view.constraints)):
        yield from templates(view, [f" {text}", text], places)


def required_text(constraint: Constraint) -> str:
    """Return the one span that a constraint asks an answer to hold, or "" if there is none."""
    if constraint.rule != "use" or constraint.kind == "json_keys":
        return ""
    spelling = {"construct": _KEYWORDS, "format": _FORMAT_OPENINGS}.get(constraint.kind, {})
    return spelling.get(constraint.value, constraint.value)


def closings(view: PromptView, texts: Sequence[str] = (")", ":", "]", "):")) -> Iterator[Candidate]:
    """Offer anchors that end a hole, such as a closing bracket.

    Args:
        texts: The texts to offer.
    """
    if isinstance(view.prompt, Hole):
        for text in texts:
            yield Candidate([Anchor(text, view.length - len(view.codec.encode(text)))])


def templates(
    view: PromptView, texts: Sequence[str] = (), places: PositiveInt = 2, anchors: Sequence[Template] = ()
) -> Iterator[Candidate]:
    """Offer your own texts and anchors.

    Args:
        texts: Texts to offer where the backbone finds them likeliest.
        places: How many positions to offer for each text.
        anchors: Fixed anchors, each with its text and position. They may exceed the policy's limits. A recipe's
            `templates` section overrides this option.
    """
    yield from (Candidate([anchor]) for text in texts for anchor in view.places(text, places))
    yield from (Candidate(anchors_of(template), ignores_limits=True) for template in anchors)


SOURCES: dict[str, Callable[..., Iterable[Candidate]]] = {
    source.__name__: source for source in (lengths, guesses, tokens, drafts, constraints, closings, templates)
}


def load_source(settings: SourceSettings) -> Source:
    """Find a source, check its options, and return it with those options bound."""
    name = check_name(settings.name, SOURCES, "source of candidates")
    source = SOURCES.get(name) or import_object(name)
    try:
        signature = inspect.signature(source)
        signature.bind(None, **settings.options)
    except TypeError as error:
        raise InputError(f"The source of candidates {name} must take a view and its options: {error}.") from None
    if source is templates and not settings.options.keys() & {"texts", "anchors"}:
        raise InputError("The source templates has nothing to offer. Give it `texts`, or give the recipe `templates`.")
    if name in SOURCES:
        _, *parameters = signature.parameters.values()
        schema = create_model("Options", __base__=Settings, **as_fields(parameters))
        validate(schema, settings.options, f"The source of candidates {name}, options.")
    return partial(source, **settings.options)


def offered_guesses(sources: Sequence[SourceSettings]) -> int:
    """Return how many of the likeliest guesses the built-in sources put on a menu."""
    return max((source.options.get("count", _GUESSES) for source in sources if source.name == "guesses"), default=0)


def source_identity(settings: SourceSettings) -> str:
    """Return a digest of a source's options. For a user's source it covers the code, and any files in the options."""
    if ":" not in settings.name:
        return digest([settings.name, settings.options])
    name, options = settings.name.rpartition(":")[2], settings.options
    return digest([name, code_of(settings.name), options, *map(Path.read_bytes, named_files(options))])
