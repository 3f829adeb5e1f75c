"""Sources of a scorer's candidates. Each is a function of a `PromptView` and its options."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from pydantic import PositiveInt, create_model

from anchordlm.core.canvas import Anchor, Hole
from anchordlm.core.templates import Template, anchors_of
from anchordlm.policy.rerank import surprising_spans
from anchordlm.policy.settings import SourceSettings
from anchordlm.policy.view import Candidate, PromptView, TemplateCandidate
from anchordlm.utils.digests import digest, named_files
from anchordlm.utils.errors import InputError
from anchordlm.utils.plugins import check_name, code_of, import_object
from anchordlm.utils.validation import Settings, as_fields, validate

Source = Callable[[PromptView], Iterable[Candidate]]
_KEYWORDS = {"comprehension": "for", "loop": "for", "recursion": ""}  # for a construct that isn't its own keyword
_FORMAT_OPENINGS = {"boxed": "\\boxed{", "hashes": "####", "sentence": "The answer is", "tags": "<answer>"}


def lengths(view: PromptView) -> Iterator[Candidate]:
    """No anchor, at each length that a hole may have."""
    return (Candidate(length=length) for length in view.lengths)


def guesses(view: PromptView, count: PositiveInt = 4) -> Iterator[Candidate]:
    """The causal LM's likeliest guesses at a hole: each one's length, and its spans that most surprise the backbone."""
    for text, log_prob in Counter(view.guesses.scores).most_common(count) if view.guesses else ():
        look = view.look(ids := view.codec.encode(text), len(ids))
        anchors = surprising_spans(ids, look.best - look.of(ids).diagonal(), view.codec, view.limits)
        yield Candidate(anchors, len(ids), log_prob)


def tokens(view: PromptView, count: PositiveInt = 4) -> Iterator[Candidate]:
    """The likeliest of the tokens that the backbone ranks second or third. Its first choices it would write anyway."""
    (glance,) = view.glances([Candidate()])
    others, width = glance.tokens[:, 1:].flatten().tolist(), glance.tokens.shape[1] - 1
    ranked = glance.probabilities[:, 1:].flatten().argsort(descending=True, stable=True).tolist()
    for index in [index for index in ranked if others[index] not in view.codec.special_ids][:count]:
        yield Candidate([Anchor(view.codec.continuation([others[index]]), index // width)])


def drafts(view: PromptView, count: PositiveInt = 4, steps: PositiveInt | None = None) -> Iterator[Candidate]:
    """Spans of the backbone's own draft, spread evenly over it."""
    ids = view.draft(steps).token_ids
    ids = [token for token in view.codec.written(ids) if token not in view.codec.end_ids]
    size = min(view.limits.max_tokens, len(ids))
    for start in sorted({(len(ids) - size) * index // max(1, count - 1) for index in range(count)}):
        yield Candidate([Anchor(view.codec.continuation(ids[start : start + size]), start)])


def constraints(view: PromptView, places: PositiveInt = 2) -> Iterator[Candidate]:
    """What a constraint asks to be used, with and without a space before it."""
    for constraint in (constraint for constraint in view.constraints if constraint.rule == "use"):
        spelling = {"construct": _KEYWORDS, "format": _FORMAT_OPENINGS}.get(constraint.kind, {})
        if text := spelling.get(constraint.value, constraint.value):
            yield from templates(view, [f" {text}", text], places)


def closings(view: PromptView, texts: Sequence[str] = (")", ":", "]", "):")) -> Iterator[Candidate]:
    """Each text at the end of a hole."""
    for text in texts if isinstance(view.prompt, Hole) else ():
        yield Candidate([Anchor(text, view.length - len(view.codec.encode(text)))])


def templates(
    view: PromptView, texts: Sequence[str] = (), places: PositiveInt = 2, anchors: Sequence[Template] = ()
) -> Iterator[Candidate]:
    """Each text at the places where the backbone finds it likeliest, and each template of `anchors` as it is."""
    yield from (Candidate([anchor]) for text in texts for anchor in view.places(text, places))
    yield from (TemplateCandidate(anchors_of(template)) for template in anchors)


SOURCES: dict[str, Callable[..., Iterable[Candidate]]] = {
    source.__name__: source for source in (lengths, guesses, tokens, drafts, constraints, closings, templates)
}


def load_source(settings: SourceSettings) -> Source:
    name = check_name(settings.name, SOURCES, "source of candidates")
    source = SOURCES.get(name) or import_object(name)
    try:
        (signature := inspect.signature(source)).bind(None, **settings.options)
    except TypeError as error:
        raise InputError(f"The source of candidates {name} must take a view and its options: {error}.") from None
    if source is templates and not settings.options.keys() & {"texts", "anchors"}:
        raise InputError("The source templates has nothing to offer. Give it `texts`, or give the recipe `templates`.")
    if name in SOURCES:
        _, *parameters = signature.parameters.values()
        schema = create_model("Options", __base__=Settings, **as_fields(parameters))
        validate(schema, settings.options, f"The source of candidates {name}, options.")
    return partial(source, **settings.options)


def source_identity(settings: SourceSettings) -> str:
    """The digest of a source's options and, for a user's own, of its code and of any files that they name."""
    if ":" not in settings.name:
        return digest([settings.name, settings.options])
    name, options = settings.name.rpartition(":")[2], settings.options
    return digest([name, code_of(settings.name), options, *map(Path.read_bytes, named_files(options))])
