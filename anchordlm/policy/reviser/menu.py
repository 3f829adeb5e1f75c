"""A reviser's menu: the edits of one draft that are worth a try, with the features of each."""

from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from math import log
from time import perf_counter
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.cost import FULL_BATCH
from anchordlm.core.canvas import Gap, Revision
from anchordlm.core.decoding import Decoding
from anchordlm.policy.base import decoded_once
from anchordlm.policy.menu import FAULTS
from anchordlm.policy.reviser.attempts import Edit, Version
from anchordlm.policy.reviser.features import (
    FEATURES,
    DraftFacts,
    Features,
    backbone_features,
    fault_features,
    reader_features,
)
from anchordlm.policy.reviser.sources import Offer, gather_offers
from anchordlm.policy.reviser.view import READING_PASSES, DraftLines, DraftView

_SHORTLIST = 56  # written edits of one section that stay on the menu
_MOST_COMPILED = 600  # written edits of one section that are looked at
_PER_TOKEN = 1.5  # nats; every token lowers a text's log-probability, so without this a deletion would always gain


@dataclass(frozen=True, eq=False)
class EditMenu:
    """The first edit is always to keep the draft."""

    draft: str
    edits: list[Edit]
    features: Tensor  # [edit, feature]
    passes: int  # of the backbone, to make the menu
    flops: int
    seconds: float = 0.0

    @property
    def is_of_sound_draft(self) -> bool:
        return bool(self.features[0, FEATURES.index("keeps_sound")])

    @cached_property
    def spans(self) -> Tensor:
        """[edit, 2]: the characters at which each edit's first gap starts and its last one ends."""
        return torch.tensor([(gaps[0].start, gaps[-1].end) if gaps else (-1, -1) for gaps, _ in self.edits])

    @cached_property
    def outcomes(self) -> list[int | None]:
        return [outcome(self.draft, edit) for edit in self.edits]

    def as_record(self) -> dict[str, Any]:
        features = b64encode(safetensors.torch.save({"features": self.features.half()})).decode()
        costs = {"passes": self.passes, "flops": self.flops, "seconds": self.seconds}
        return {"edits": self.edits, "features": features, **costs}


@decoded_once
def menu_from_record(draft: str, record: dict[str, Any]) -> EditMenu:
    edits = [
        Edit(tuple(map(Gap._make, gaps)), None if fillings is None else tuple(fillings))
        for gaps, fillings in record["edits"]
    ]
    features = safetensors.torch.load(b64decode(record["features"]))["features"].float()
    return EditMenu(draft, edits, features, record["passes"], record["flops"], record["seconds"])


def outcome(draft: str, edit: Edit) -> int | None:
    """Return the hash of the text that an edit leads to, since a menu's texts would be many copies of its draft."""
    fillings = edit.fillings or tuple(f"\0{gap.length}\0" for gap in edit.gaps)
    return hash(Revision(draft, edit.gaps, fillings).text) if edit.gaps else None


def reading_size(version: Version) -> int:
    """Return the characters of a draft and its prompt. Only drafts of about the same size can share a batch."""
    return len(str(version.task.shown)) + len(version.text)


@torch.no_grad()
def build_edit_menus(
    backbone: Backbone,
    causal_lm: tuple[Any, Any] | None,
    decoding: Decoding,
    sources: Sequence[str],
    versions: Sequence[Version],
) -> Iterator[tuple[Version, EditMenu]]:
    """Yield each draft with its menu. `causal_lm` is a model with its tokenizer, which reads the drafts too."""
    for group in _groups(backbone, causal_lm, versions):
        began = perf_counter()
        offers = gather_offers([view for views in group.values() for view in views], sources, decoding)
        menus = {lines: _menu(lines, {view: offers.pop(view) for view in group[lines]}) for lines in group}
        seconds = (perf_counter() - began) / len(group)
        yield from ((lines.version, replace(menu, seconds=seconds)) for lines, menu in menus.items())


def _groups(
    backbone: Backbone, causal_lm: tuple[Any, Any] | None, versions: Sequence[Version]
) -> Iterator[dict[DraftLines, list[DraftView]]]:
    """Yield the sections of drafts of about the same size, enough at a time for their words to fill a batch.

    A larger group would take more memory, since the causal LM's reading of each draft is held until the group's end.
    """
    full = FULL_BATCH.get(backbone.device.type, FULL_BATCH["cpu"])
    group: dict[DraftLines, list[DraftView]] = {}
    for lines in map(DraftLines, sorted(versions, key=reading_size)):
        views = [DraftView(backbone, causal_lm, lines, span) for span in lines.sections()]
        if group and READING_PASSES * sum(view.draft.size for view in chain(views, *group.values())) > full:
            yield group
            group = {}
        group[lines] = views
    if group:
        yield group


def _menu(lines: DraftLines, by_section: Mapping[DraftView, Sequence[Offer]]) -> EditMenu:
    """Describe the edits that are offered for the sections of one draft."""
    facts = DraftFacts(lines)
    rows = [(Edit(), facts.of_keeping())]
    for view, offers in by_section.items():
        described = _shortlist(view, facts, [offer for offer in offers if offer.edit.fillings is not None])
        for offer in offers:
            if offer.edit.fillings is None:
                described.append((offer, backbone_features(view, offer) if view.passes else {}))
        rows += [(offer.edit, facts.common | facts.of_place(view, offer) | features) for offer, features in described]
    table = torch.tensor([[features.get(name, 0) for name in FEATURES] for _, features in rows], dtype=torch.half)
    passes, flops = sum(view.passes for view in by_section), sum(view.flops for view in by_section)
    return EditMenu(lines.text, [edit for edit, _ in rows], table.float(), passes, flops)


def _shortlist(view: DraftView, facts: DraftFacts, offers: Sequence[Offer]) -> list[tuple[Offer, Features]]:
    """Describe the most promising of the written edits that compile. Those that give the same program are one."""
    if not offers:
        return []
    texts = {offer: Revision(view.text, offer.edit.gaps, offer.edit.fillings or ()).text for offer in offers}
    features = {offer: backbone_features(view, offer) for offer in offers}
    examined = sorted(offers, key=lambda offer: -features[offer]["margin"])[:_MOST_COMPILED]
    by_program: dict[str | None, list[Offer]] = {}
    for offer in sorted(examined, key=lambda offer: (any(offer.edit.fillings or ()), offer.sort != "word")):
        by_program.setdefault(view.lines.key(view.outline(texts[offer])), []).append(offer)
    outline, distinct = view.outline(view.text), []
    unchanged, before = view.lines.key(outline), facts.faults_of(outline)
    for key, (offer, *others) in by_program.items():
        if key not in (None, unchanged):
            features[offer] |= fault_features(before, facts.faults_of(view.outline(texts[offer])))
            features[offer]["votes"] = log(1 + len(others))
            distinct.append(offer)
    reader = view.reader
    changes = dict(zip(distinct, reader.changes([texts[offer] for offer in distinct]), strict=True)) if reader else {}
    for offer, change in changes.items():
        features[offer] |= reader_features(view, offer, change)
    kept = sorted(distinct, key=lambda offer: -_promise(features[offer]))[:_SHORTLIST]
    if reader and kept:
        read = [changes[offer] for offer in kept]
        gains = [gain + _PER_TOKEN * change.added for gain, change in zip(reader.gains(read), read, strict=True)]
        for offer, gain in zip(kept, gains, strict=True):
            features[offer] |= {"gain": max(-25, min(25, gain)), "gain_below_best": min(25, max(gains) - gain)}
    return [(offer, features[offer] | facts.of_words(offer)) for offer in kept]


def _promise(features: Features) -> float:
    new_faults = sum(features.get(fault, 0) for fault in (*FAULTS, "unmet_constraints"))
    return features.get("first_token_gain", 0) + 0.4 * features["margin"] - 4 * new_faults
