"""Rollouts that were made before, by all that they depend on."""

import json
from collections import OrderedDict
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from anchordlm.backbones.backbone import Backbone
from anchordlm.utils.digests import digest, of_packages
from anchordlm.utils.storage import read_lines, write_lines

_OVERHEAD = 250  # bytes that Python spends on an entry, besides its text


def sampler_code() -> str:
    """The digest of all code that a rollout depends on, ours and the libraries'."""
    ours = of_packages("anchordlm.utils", "anchordlm.core", "anchordlm.backbones", "anchordlm.denoising")
    return digest([ours, *map(version, ("torch", "transformers", "tokenizers", "peft"))])


class Memo:
    """It holds at most `most_bytes`, and the oldest entries go first. Values are kept as JSON, which is compact."""

    def __init__(self, most_bytes: int = 2**26) -> None:
        self.most_bytes, self.bytes = most_bytes, 0
        self.seconds_saved = 0.0  # what the rollouts that it has served took when they were made
        self._entries: OrderedDict[str, str] = OrderedDict()
        self._weights: Any = None
        self.journal: Path | None = None

    def follow(self, backbone: Backbone) -> None:
        """Forget everything if the backbone's weights have changed.

        torch counts each tensor's updates, but not those of a fused optimizer, so a few values are compared too.
        """
        model = backbone.model
        updates = sum(weight._version for weight in model.parameters() if not weight.is_inference())
        values = torch.cat([weight.data.flatten()[:4].float() for weight in model.parameters()])
        weights = id(model), backbone.dtype, backbone.device, updates, values.tolist()
        if self._weights not in (None, weights):
            self._entries.clear()
            self.bytes, self.journal = 0, None
        self._weights = weights

    def keep_in(self, journal: Path) -> None:
        """Read what a stopped run left in this file, and write to it from now on.

        Rounding depends a little on which rows share a batch, so a run resumes exactly only if it skips the same rows.
        The file's name gets the digest of the sampler's code, so that what other code made is never read.
        """
        journal = journal.with_stem(f"{journal.stem}-{sampler_code()}")
        for entries in read_lines(journal) if journal.exists() else ():
            self._remember(entries)
        self.journal = journal
        write_lines(journal, [self._entries])  # less any line that a kill cut short

    def get(self, key: str) -> Any:
        return json.loads(self._entries.get(key, "null"))

    def add(self, values: Mapping[str, Any]) -> None:
        entries = {key: json.dumps(value, separators=(",", ":")) for key, value in values.items()}
        self._remember(entries)
        if self.journal and entries:
            with self.journal.open("a", encoding="utf-8") as lines:
                lines.write(json.dumps(entries) + "\n")
            if self.journal.stat().st_size > 2 * self.most_bytes:
                write_lines(self.journal, [self._entries])

    def _remember(self, entries: Mapping[str, str]) -> None:
        for key, text in entries.items():
            if key not in self._entries:
                self._entries[key] = text
                self.bytes += _OVERHEAD + len(text)
        while self.bytes > self.most_bytes:
            self.bytes -= _OVERHEAD + len(self._entries.popitem(last=False)[1])
