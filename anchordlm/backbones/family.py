"""A family: all that must be known to run its checkpoints on a stock transformers class."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anchordlm.core.decoding import Decoding
from anchordlm.utils.errors import InputError

Config = dict[str, Any]
_NAMELESS = re.compile(r"snapshots|[0-9a-f]{40}|checkpoint-\w+")  # folders that take their parent's name


@dataclass(frozen=True)
class Family:
    name: str
    stock_type: str  # the transformers model_type that runs it, such as llama
    # How its checkpoints are recognised. With no model_type, it is used only where it is asked for by name.
    model_type: str | None = None  # in their config.json
    named: str = ""  # a pattern that their hub id, folder name or `architectures` must also hold
    # How they are read.
    config: Callable[[Config], Config] = dict  # their config.json -> the stock config's fields
    requires: Mapping[str, Any] = field(default_factory=dict)  # settings that the stock class can't vary
    keys: Mapping[str, str] = field(default_factory=dict)  # regular expression in a tensor's name -> its replacement
    fused_qkv: str | None = None  # a tensor that holds the query, key and value weights, after renaming
    tokenizer: str = "PreTrainedTokenizerFast"  # the class for a checkpoint with no tokenizer.json
    # How they are run.
    mask_token: str | int | None = None  # where neither the tokenizer nor the config declares it
    end_tokens: tuple[str, ...] = ()  # besides the tokenizer's own; those that it lacks are ignored
    filler: str | None = None  # what follows a response to the end of the canvas, if not the end-of-text token
    shift: bool = False  # the output at position i - 1 predicts token i
    block: int | None = None  # attention is full within blocks of this size, and causal between them
    causal_context: bool = False  # with `block`: the prompt and finished blocks attend causally, and seed the next
    expand_token: str | None = None  # it stands for two masks; such a model's end token deletes its own position
    framed: bool = False  # text stands between the start and end tokens, though the tokenizer adds neither
    context: int | None = None  # where the config overstates it
    chat: bool = True  # False for a base model, whose tokenizer may have inherited a template
    template: str | None = None  # a chat template, for a tokenizer that has none
    thinking: bool = False  # leave the template's enable_thinking on; turning it off adds an empty thought
    decoding: Decoding = field(default_factory=Decoding)

    def __post_init__(self) -> None:
        if self.causal_context and (self.shift or not self.block):
            raise InputError(f"The family {self.name} has causal_context, so give it a block and no shift.")

    @property
    def has_uniform_noise(self) -> bool:
        """Its noise is random tokens, and not masks."""
        return self.stock_type == "diffusion_gemma"

    def recognises(self, config: Config, name: str) -> bool:
        parts = Path(name).resolve().parts if Path(name).is_dir() else [name]
        label = next((part for part in reversed(parts) if not _NAMELESS.fullmatch(part)), "")
        clues = " ".join([label, *(config.get("architectures") or [])])
        return self.model_type == config.get("model_type", "") and bool(re.search(self.named, clues, re.IGNORECASE))

    def rename(self, key: str) -> str:
        for pattern, replacement in self.keys.items():
            key = re.sub(pattern, replacement, key)
        return key
