"""Stand-ins for the GPU recipes' models, at their real shapes, that need no download."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any
from unittest.mock import patch

import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from anchordlm.backbones import scratch
from anchordlm.backbones.settings import Size
from anchordlm.envs.generated import generated
from anchordlm.utils.hub import ModelFiles
from benchmarks.random_backbone import shape_fields

# Each model's `model_type`, and its shape.
MODELS = {
    "GSAI-ML/LLaDA-1.5": ("llada", "llada-8b"),
    "Dream-org/Dream-Coder-v0-Instruct-7B": ("Dream", "dream-7b"),
    "apple/DiffuCoder-7B-cpGRPO": ("Dream", "dream-7b"),
    "dllm-hub/Qwen2.5-Coder-0.5B-Instruct-diffusion-mdlm-v0.1": ("a2d-qwen2", "qwen-0.5b"),
    "Qwen/Qwen2.5-0.5B-Instruct": ("qwen2", "qwen-0.5b"),
    "Qwen/Qwen2.5-Coder-0.5B-Instruct": ("qwen2", "qwen-0.5b"),
}
_LLADA_KEYS = {
    "num_hidden_layers": "n_layers",
    "hidden_size": "d_model",
    "intermediate_size": "mlp_hidden_size",
    "num_attention_heads": "n_heads",
    "num_key_value_heads": "n_kv_heads",
    "max_position_embeddings": "max_sequence_length",
    "tie_word_embeddings": "weight_tying",
}
_TINY_VOCABULARY = 2048


def stand_in(name: str, root: Path, tiny: bool) -> str:
    """Write a model's config and a made-up tokenizer to a folder in `root`. An unknown model's name is kept."""
    if name not in MODELS:
        return name
    kind, shape = MODELS[name]
    fields = shape_fields("tiny") | {"vocab_size": _TINY_VOCABULARY} if tiny else shape_fields(shape)
    tokenizer = made_up_tokenizer(fields["vocab_size"])
    config = fields | {
        "model_type": kind,
        "max_position_embeddings": 4096 if kind == "llada" else 32768,
        "rope_theta": 5e5 if kind == "llada" else 1e6,
        "rms_norm_eps": 1e-5 if kind == "llada" else 1e-6,
        "tie_word_embeddings": shape == "qwen-0.5b",
        **{key: getattr(tokenizer, key) for key in ("pad_token_id", "eos_token_id")},
    }
    if kind == "llada":
        config = {_LLADA_KEYS.get(key, key): value for key, value in config.items()}
    folder = root / name  # some families are known by their names
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def made_up_tokenizer(size: int) -> PreTrainedTokenizerFast:
    """Train a tokenizer on generated programs, and fill it up with words of one token each.

    Whatever a random model writes then has about as many tokens when it is read again.
    """
    texts = (f"{task.prompt}\n{task.reference}" for task in generated(test=1, validation=1, train=50).all)
    tokenizer = scratch.train_tokenizer(texts, Size())
    saved = json.loads(tokenizer.backend_tokenizer.to_str())
    vocabulary = saved["model"]["vocab"]
    words = ("Ġ" + "".join(letters) for letters in product(ascii_lowercase, repeat=4))  # Ġ is a space
    for word in islice((word for word in words if word not in vocabulary), size - len(vocabulary)):
        vocabulary[word] = len(vocabulary)
    saved["model"]["ignore_merges"] = True
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(saved)),
        chat_template=tokenizer.chat_template,
        **tokenizer.special_tokens_map,
    )


@contextmanager
def random_weights(run: Path) -> Iterator[None]:
    """Give each causal LM the same random weights at every load, made on its device, unless it is saved in `run`."""
    load = AutoModelForCausalLM.from_pretrained

    def make(name: str | Path, **options: Any) -> Any:
        if Path(name).resolve().is_relative_to(run.resolve()):
            return load(name, **options)
        config = options.get("config") or AutoConfig.from_pretrained(name, trust_remote_code=False)
        device = torch.device(options["device_map"])
        with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_config(
                config, dtype=options["dtype"], attn_implementation=options.get("attn_implementation")
            )
        model.name_or_path = name
        no_faults: dict[str, list[str]] = {f"{kind}_keys": [] for kind in ("missing", "unexpected", "mismatched")}
        return (model.eval(), no_faults) if options.get("output_loading_info") else model.eval()

    with (
        patch.object(AutoModelForCausalLM, "from_pretrained", make),
        patch.object(ModelFiles, "fetch_weights", lambda _: None),
    ):
        yield
