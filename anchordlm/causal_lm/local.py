"""A causal LM on this machine, through transformers or vLLM."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, TopPLogitsWarper

from anchordlm.backbones.flops import Cost
from anchordlm.causal_lm.baseline import Completion, filling, is_filled, left_side
from anchordlm.causal_lm.generation import generate
from anchordlm.causal_lm.loading import describe_causal_lm, load_causal_lm
from anchordlm.core.canvas import Hole, Prompt
from anchordlm.core.chat import apply_template, as_text
from anchordlm.core.decoding import Decoding
from anchordlm.utils.errors import ContextError
from anchordlm.utils.hub import hub_revision, read_model_files

_BATCH = 16


class CausalCodec:
    """Prompts to token ids. It needs no weights."""

    def __init__(self, name: str, chat: bool | None = None) -> None:
        self.tokenizer, self.context = describe_causal_lm(name, "baseline")
        if chat is False:
            self.tokenizer.chat_template = None

    def encode(self, prompt: Prompt, length: int) -> list[int]:
        if not isinstance(prompt, Hole) and self.tokenizer.chat_template:
            ids = apply_template(self.tokenizer, prompt)
        else:
            text = left_side(prompt) if isinstance(prompt, Hole) else as_text(prompt)
            ids = self.tokenizer.encode(text, split_special_tokens=True, verbose=False) or [self.tokenizer.eos_token_id]
        if len(ids) + length > self.context:
            raise ContextError(
                f"The prompt ({len(ids)} tokens) and the response ({length}) exceed the model's context of "
                f"{self.context} tokens. Lower decoding.length."
            )
        return ids

    def decode(self, prompt: Prompt, given: list[int], written: list[int]) -> str:
        text = self._continuation(given, written)
        return filling(prompt, text) if isinstance(prompt, Hole) else text

    def is_done(self, prompt: Prompt, given: list[int], written: list[int]) -> bool:
        return isinstance(prompt, Hole) and is_filled(prompt, self._continuation(given, written))

    def _continuation(self, given: list[int], written: list[int]) -> str:
        """After the prompt's last token, since a SentencePiece tokenizer drops the space that a text begins with."""
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        before, whole = (self.tokenizer.decode(ids, **options) for ids in (given[-1:], given[-1:] + written))
        return whole.removeprefix(before)


class _Local(ABC):
    chunk = 64
    cost: Cost

    def __init__(self, name: str, chat: bool | None, device: torch.device, dtype: torch.dtype) -> None:
        self.codec = CausalCodec(name, chat)
        self.source = {
            "revision": hub_revision(name),
            "device": str(device),
            "dtype": str(dtype).removeprefix("torch."),
        }

    def write(self, prompts: Sequence[Prompt], decoding: Decoding, seeds: Sequence[int]) -> list[Completion]:
        given = [self.codec.encode(prompt, decoding.length) for prompt in prompts]
        completions = []
        for prompt, ids, new in zip(prompts, given, self._generate(prompts, given, decoding, seeds), strict=True):
            size = next((size for size in range(1, len(new)) if self.codec.is_done(prompt, ids, new[:size])), len(new))
            text, flops = self.codec.decode(prompt, ids, new[:size]), self.cost.generation(len(ids), size)
            completions.append(Completion(text, size, flops, new[:size]))
        return completions

    @abstractmethod
    def _generate(
        self, prompts: Sequence[Prompt], given: list[list[int]], decoding: Decoding, seeds: Sequence[int]
    ) -> list[list[int]]:
        """Each row's new tokens, with its end token."""


class Transformers(_Local):
    measured: tuple[str, ...] = ("seconds", "peak_memory")

    def __init__(
        self, name: str, chat: bool | None, device: torch.device, dtype: torch.dtype, batch_size: int | None = None
    ) -> None:
        super().__init__(name, chat, device, dtype)
        self.model = load_causal_lm(name, device, dtype)
        theirs = self.model.generation_config.eos_token_id
        self.ends = {self.codec.tokenizer.eos_token_id, *(theirs if isinstance(theirs, list) else [theirs])} - {None}
        self.cost, self.batch_size = Cost.of(self.model), batch_size or _BATCH

    def _generate(
        self, prompts: Sequence[Prompt], given: list[list[int]], decoding: Decoding, seeds: Sequence[int]
    ) -> list[list[int]]:
        def options(rows: list[int], start: int) -> dict[str, Any]:
            draws = [_Draws(decoding, [seeds[row] for row in rows], self.model.device)] if decoding.temperature else []
            filled = partial(self._filled, [prompts[row] for row in rows], start)
            return {"logits_processor": draws, "stopping_criteria": [filled]}

        return generate(self.model, self.codec.tokenizer, given, decoding.length, self.ends, self.batch_size, options)

    def _filled(self, prompts: Sequence[Prompt], start: int, input_ids: Tensor, scores: object, **_: object) -> Tensor:
        rows = zip(prompts, input_ids.tolist(), strict=True)
        return input_ids.new_tensor(
            [self.codec.is_done(prompt, ids[:start], ids[start:]) for prompt, ids in rows]
        ).bool()


class _Draws:
    """Samples each row from its own seed, which `generate` can't, and leaves its greedy choice no other token."""

    def __init__(self, decoding: Decoding, seeds: Sequence[int], device: torch.device) -> None:
        self.decoding, self.generators = decoding, [torch.Generator(device).manual_seed(seed) for seed in seeds]

    def __call__(self, input_ids: Any, scores: Any) -> Tensor:
        chances = TopPLogitsWarper(self.decoding.top_p)(input_ids, scores / self.decoding.temperature).softmax(-1)
        drawn = [
            torch.multinomial(row, 1, generator=generator)
            for row, generator in zip(chances, self.generators, strict=True)
        ]
        return torch.full_like(scores, -torch.inf).scatter(1, torch.stack(drawn), 0)


class Vllm(_Local):
    measured: tuple[str, ...] = ("seconds",)

    def __init__(self, name: str, chat: bool | None, device: torch.device, dtype: torch.dtype, context: int) -> None:
        super().__init__(name, chat, device, dtype)
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        import vllm  # an extra

        with torch.device("meta"):
            self.cost = Cost.of(AutoModelForCausalLM.from_config(read_model_files(name)[0]))
        self.engine = vllm.LLM(name, dtype=self.source["dtype"], max_model_len=context, generation_config="vllm")
        self.settings = vllm.SamplingParams

    def _generate(
        self, prompts: Sequence[Prompt], given: list[list[int]], decoding: Decoding, seeds: Sequence[int]
    ) -> list[list[int]]:
        shared = {"max_tokens": decoding.length, "temperature": decoding.temperature, "top_p": decoding.top_p}
        settings = [self.settings(seed=seed, **shared) for seed in seeds]
        outputs = self.engine.generate([{"prompt_token_ids": ids} for ids in given], settings, use_tqdm=False)
        return [list(output.outputs[0].token_ids) for output in outputs]
