"""A causal LM on this machine: load it, generate with it, and run it as a baseline through transformers or vLLM."""

import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, GenerationConfig, TopPLogitsWarper

from anchordlm.backbones.cost import Cost
from anchordlm.backbones.tokenizer_check import check_tokenizer
from anchordlm.causal_lm.baseline import Completion, filling, is_filled, left_side
from anchordlm.core.canvas import Hole, Prompt
from anchordlm.core.chat import apply_template, as_text
from anchordlm.core.decoding import Decoding
from anchordlm.utils.devices import dtype_name, pick_dtype
from anchordlm.utils.errors import ContextError, InputError
from anchordlm.utils.hub import (
    NO_REMOTE_CODE,
    ModelFiles,
    context_limit,
    explain_load_errors,
    hub_revision,
    read_model_files,
)

_BATCH_SIZE = 16
_SHORT = 1024  # any prompt may be padded to this many tokens
_MASK_ENTRIES = 4096**2  # the most entries of a batch's attention mask, for each row that a full batch has


def load_causal_lm(name: str, device: torch.device, dtype: torch.dtype, revision: str | None = None) -> Any:
    """Load a causal LM from a hub id or folder, and refuse a checkpoint that lacks weights."""
    files = ModelFiles.open(name, revision)
    files.fetch_small_files()
    files.find("generation_config.json")  # it has the end tokens
    files.fetch_weights()
    auto: Any = AutoModelForCausalLM
    with explain_load_errors(f"the weights of '{name}'"):
        model, report = auto.from_pretrained(
            name, dtype=dtype, device_map=device, output_loading_info=True, **files.from_cache, **NO_REMOTE_CODE
        )
    if missing := report["missing_keys"]:
        raise InputError(
            f"'{name}' lacks {len(missing)} tensors, such as {min(missing)}, so it would predict noise. Use a "
            "checkpoint that was saved with its language-model head."
        )
    model.loss_type = model.loss_type or "ForCausalLM"  # transformers can't tell from GPT-2's class name, and warns
    model.get_output_embeddings().register_forward_pre_hook(_contiguous)
    return without_sampling_settings(model)


def _contiguous(head: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    """Make the head's input contiguous. For a slice, torch reads the head once per row, and in bfloat16 copies it."""
    return tuple(hidden.contiguous() for hidden in inputs)


def causal_lm_dtype(
    name: str, device: torch.device, dtype: str = "auto", revision: str | None = None, *, training: bool = False
) -> torch.dtype:
    """Return the dtype for a causal LM's frozen weights."""
    return pick_dtype(device, dtype, read_model_files(name, revision)[0], training=training)


def without_sampling_settings(model: Any) -> Any:
    """Drop the publisher's sampling settings, since a repetition penalty, say, would change the distribution."""
    tokens = {key: getattr(model.generation_config, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    model.generation_config = GenerationConfig(**tokens)
    return model


def count_positions_after_padding(model: Any) -> None:
    """Make a model count positions from each row's first real token whenever it is given no `position_ids`.

    TRL pads prompts on the left and gives no positions when it scores samples, though `generate` gave them. A model
    with absolute positions, such as GPT-2, would then be updated at other positions than it was sampled at.
    """
    trunk = unwrapped(model).base_model
    if takes(trunk, "position_ids"):
        trunk.register_forward_pre_hook(_with_positions, with_kwargs=True)


def positions_in(attention_mask: torch.Tensor) -> torch.Tensor:
    return (attention_mask.cumsum(1) - 1).clamp(min=0)


def _with_positions(_: Any, args: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    ids, mask = args[0] if args else inputs.get("input_ids"), inputs.get("attention_mask")
    if ids is None or inputs.get("position_ids") is not None or getattr(mask, "shape", None) != ids.shape:
        return None
    return args, inputs | {"position_ids": positions_in(inputs["attention_mask"])}


def describe_causal_lm(name: str, role: str = "policy", revision: str | None = None) -> tuple[Any, int]:
    """Return a causal LM's tokenizer and context limit, without loading its weights. `role` is for the message."""
    files = ModelFiles.open(name, revision)
    config, tokenizer = files.read_config_and_tokenizer()
    is_masked_lm = any(architecture.endswith("MaskedLM") for architecture in config.architectures or [])
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or is_masked_lm or tokenizer.eos_token is None:
        raise InputError(f"The {role} '{name}' isn't a causal LM. Use one such as HuggingFaceTB/SmolLM2-135M-Instruct.")
    check_tokenizer(name, config, files.read_json("config.json") or {}, tokenizer)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer, context_limit(config, tokenizer)


def unwrapped(model: Any) -> Any:
    """Return the causal LM inside a PeftModel, with the adapter's layers still in it, or any other model as it is."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def takes(model: Any, argument: str) -> bool:
    """Tell whether the model's `forward` has this argument."""
    return argument in inspect.signature(unwrapped(model).forward).parameters


def cache_keyword(model: Any) -> str:
    return "cache" if takes(model, "cache") else "past_key_values"  # transformers renamed it


def has_full_attention(config: Any) -> bool:
    """Tell whether every layer has full attention, and follows the mask and the positions that it is given."""
    layers = getattr(config, "layer_types", None) or ()
    is_full = set(layers) == {"full_attention"} if layers else not getattr(config, "sliding_window", None)
    model: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return is_full and model.is_backend_compatible()


def batches_by_length(prompts: Sequence[list[int]], batch_size: int) -> Iterator[list[int]]:
    """Yield batches of indices into `prompts`. Long prompts go in smaller batches, apart from much shorter ones."""
    batch: list[int] = []
    for index in sorted(range(len(prompts)), key=lambda index: len(prompts[index])):
        width = len(prompts[index])
        is_full = len(batch) == batch_size or (len(batch) + 1) * width**2 > batch_size * _MASK_ENTRIES
        if batch and (is_full or width > max(_SHORT, 2 * len(prompts[batch[0]]))):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


@torch.no_grad()
def generate(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    end_ids: Collection[int],
    batch_size: int,
    batch_options: Callable[[list[int], int], dict[str, Any]] | None = None,
) -> list[list[int]]:
    """Decode greedily, and return each prompt's new tokens, including its end token.

    `batch_options` is given a batch's indices and padded length, and returns further keywords for `model.generate`.
    """
    greedy = GenerationConfig(
        max_new_tokens=max_new_tokens,
        do_sample=False,
        eos_token_id=sorted(end_ids),
        pad_token_id=tokenizer.pad_token_id,
    )
    completions = {}
    for rows in batches_by_length(prompts, batch_size):
        inputs = tokenizer.pad({"input_ids": [prompts[row] for row in rows]}, padding_side="left", return_tensors="pt")
        start = inputs["input_ids"].shape[1]
        options = batch_options(rows, start) if batch_options else {}
        output = model.generate(**inputs.to(model.device), generation_config=greedy, **options)
        for row, ids in zip(rows, output[:, start:].tolist(), strict=True):
            completions[row] = ids[: next((at + 1 for at, token in enumerate(ids) if token in end_ids), None)]
    return [completions[row] for row in range(len(prompts))]


class CausalCodec:
    """Turns prompts into a baseline's token ids, and its output into text. It needs no weights."""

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
        """Decode the new tokens after the prompt's last, since SentencePiece drops the space that begins a text."""
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        before, whole = (self.tokenizer.decode(ids, **options) for ids in (given[-1:], given[-1:] + written))
        return whole.removeprefix(before)


class _LocalBaseline(ABC):
    chunk = 64
    cost: Cost

    def __init__(self, name: str, chat: bool | None, device: torch.device, dtype: torch.dtype) -> None:
        self.codec = CausalCodec(name, chat)
        self.source = {"revision": hub_revision(name), "device": str(device), "dtype": dtype_name(dtype)}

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
        """Return each row's new tokens, including its end token."""


class Transformers(_LocalBaseline):
    """A `LeftToRightModel` that generates with transformers."""

    measured: tuple[str, ...] = ("seconds", "peak_memory")

    def __init__(
        self, name: str, chat: bool | None, device: torch.device, dtype: torch.dtype, batch_size: int | None = None
    ) -> None:
        super().__init__(name, chat, device, dtype)
        self.model = load_causal_lm(name, device, dtype)
        theirs = self.model.generation_config.eos_token_id
        self.ends = {self.codec.tokenizer.eos_token_id, *(theirs if isinstance(theirs, list) else [theirs])} - {None}
        self.cost, self.batch_size = Cost.of(self.model), batch_size or _BATCH_SIZE

    def _generate(
        self, prompts: Sequence[Prompt], given: list[list[int]], decoding: Decoding, seeds: Sequence[int]
    ) -> list[list[int]]:
        def options(rows: list[int], start: int) -> dict[str, Any]:
            row_seeds = [seeds[row] for row in rows]
            samplers = [_SeededSampler(decoding, row_seeds, self.model.device)] if decoding.temperature else []
            filled = partial(self._filled, [prompts[row] for row in rows], start)
            return {"logits_processor": samplers, "stopping_criteria": [filled]}

        return generate(self.model, self.codec.tokenizer, given, decoding.length, self.ends, self.batch_size, options)

    def _filled(self, prompts: Sequence[Prompt], start: int, input_ids: Tensor, scores: object, **_: object) -> Tensor:
        rows = zip(prompts, input_ids.tolist(), strict=True)
        are_done = [self.codec.is_done(prompt, ids[:start], ids[start:]) for prompt, ids in rows]
        return input_ids.new_tensor(are_done).bool()


class _SeededSampler:
    """A logits processor that samples each row from its own seed, which `generate` can't, and bans all other tokens."""

    def __init__(self, decoding: Decoding, seeds: Sequence[int], device: torch.device) -> None:
        self.decoding, self.generators = decoding, [torch.Generator(device).manual_seed(seed) for seed in seeds]

    def __call__(self, input_ids: Any, scores: Any) -> Tensor:
        chances = TopPLogitsWarper(self.decoding.top_p)(input_ids, scores / self.decoding.temperature).softmax(-1)
        rows = zip(chances, self.generators, strict=True)
        drawn = [torch.multinomial(row, 1, generator=generator) for row, generator in rows]
        return torch.full_like(scores, -torch.inf).scatter(1, torch.stack(drawn), 0)


class Vllm(_LocalBaseline):
    """A `LeftToRightModel` that generates with vLLM."""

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
