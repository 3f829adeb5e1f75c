"""Call the makers' samplers, unchanged, from checkouts. `scripts/benchmark sampler` times them.

LLaDA's and Dream's run on the same model object as ours.
"""

import sys
from contextlib import redirect_stdout
from functools import cached_property
from importlib import import_module
from pathlib import Path
from runpy import run_path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from anchordlm import Backbone


class LladaSampler:
    def __init__(self, checkout: Path, backbone: Backbone) -> None:
        self.generate, self.backbone = run_path(str(checkout / "generate.py"))["generate"], backbone

    def __call__(self, prompts: Tensor, length: int, block: int, steps: int, temperature: float) -> None:
        settings = {"steps": steps, "gen_length": length, "block_length": block, "temperature": temperature}
        self.generate(self.backbone.model, prompts, mask_id=self.backbone.codec.mask_id, **settings)


class DreamSampler:
    """Dream's sampler, from the copy in Fast-dLLM's checkout. It has no blocks."""

    def __init__(self, checkout: Path, backbone: Backbone) -> None:
        sys.path.append(str(checkout / "dream/model"))
        self.backbone = backbone

    @torch.no_grad()
    def __call__(self, prompts: Tensor, length: int, block: int, steps: int, temperature: float) -> None:
        backbone = self.backbone

        class Model:
            device = backbone.device

            def __call__(self, ids: Tensor, *_: Any) -> Any:
                return backbone.model(ids)

        settings = SimpleNamespace(
            max_length=prompts.shape[1] + length,
            steps=steps,
            temperature=temperature,
            mask_token_id=backbone.codec.mask_id,
            eps=1e-3,
            alg="entropy",
            **dict.fromkeys(["output_history", "return_dict_in_generate", "alg_temp", "top_p", "top_k"]),
        )
        hooks = (lambda step, ids, logits: ids), (lambda step, ids, logits: logits)
        with redirect_stdout(None):  # it prints its own timing
            import_module("generation_utils").DreamGenerationMixin._sample(Model(), prompts, None, settings, *hooks)


class FastDllmSampler:
    """Fast-dLLM's dual cache. It needs its own LLaDA class, which is built at the backbone's shape on first use."""

    def __init__(self, checkout: Path, backbone: Backbone) -> None:
        sys.path.append(str(checkout / "llada"))
        self.backbone = backbone

    def __call__(self, prompts: Tensor, length: int, block: int, steps: int) -> None:
        settings = {"steps": steps, "gen_length": length, "block_length": block, "mask_id": self.backbone.codec.mask_id}
        import_module("generate").generate_with_dual_cache(self.model, prompts, **settings)

    @cached_property
    def model(self) -> Any:
        backbone, ours = self.backbone, self.backbone.model.config
        config = import_module("model.configuration_llada").LLaDAConfig(
            d_model=ours.hidden_size,
            n_layers=ours.num_hidden_layers,
            mlp_hidden_size=ours.intermediate_size,
            n_heads=ours.num_attention_heads,
            n_kv_heads=ours.num_key_value_heads,
            max_sequence_length=2048,
            vocab_size=ours.vocab_size,
            embedding_size=ours.vocab_size,
            weight_tying=False,
            rope=True,
            block_type="llama",
            activation_type="silu",
            layer_norm_type="rms",
            include_bias=False,
            init_device=str(backbone.device),
            use_cache=False,
        )
        config.use_cache, config.train_max_sequence_length = False, 2048
        modeling = import_module("model.modeling_llada")
        inner = modeling.LLaDAModel(modeling.create_model_config_from_pretrained_config(config))
        model = import_module("generate").LLaDAModelLM(config, inner).to(backbone.dtype).eval()
        model.model.transformer.ff_out.weight.data[backbone.codec.mask_id] = 0  # or it might predict masks for ever
        return model
