"""Call the makers' samplers, unchanged, from checkouts that the user has. For benchmark_sampler.py."""

import sys
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from runpy import run_path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from anchordlm import Backbone


class Peers:
    """Each sampler is None without its checkout. LLaDA's and Dream's run on the very model that ours does."""

    def __init__(self, llada: Path | None, fast_dllm: Path | None) -> None:
        self.llada = self.dream = self.fast_dllm = self._their_model = None
        if llada:
            self._generate, self.llada = run_path(str(llada / "generate.py"))["generate"], self._llada
        if fast_dllm:
            sys.path += [str(fast_dllm / "llada"), str(fast_dllm / "dream/model")]
            self.dream, self.fast_dllm = self._dream, self._fast_dllm

    def _llada(
        self, backbone: Backbone, prompts: Tensor, length: int, block: int, steps: int, temperature: float
    ) -> None:
        settings = {"steps": steps, "gen_length": length, "block_length": block, "temperature": temperature}
        self._generate(backbone.model, prompts.to(backbone.device), mask_id=backbone.codec.mask_id, **settings)

    @torch.no_grad()
    def _dream(
        self, backbone: Backbone, prompts: Tensor, length: int, block: int, steps: int, temperature: float
    ) -> None:
        class Model:
            device = backbone.device

            def __call__(self, ids: Tensor, *_: Any) -> Any:
                return backbone.model(ids)

        theirs = import_module("generation_utils")
        unset = dict.fromkeys(["output_history", "return_dict_in_generate", "alg_temp", "top_p", "top_k"])
        settings = SimpleNamespace(max_length=prompts.shape[1] + length, steps=steps, temperature=temperature, **unset)
        vars(settings).update(mask_token_id=backbone.codec.mask_id, eps=1e-3, alg="entropy")
        hooks = (lambda step, ids, logits: ids), (lambda step, ids, logits: logits)
        with redirect_stdout(None):  # it prints its own timing
            theirs.DreamGenerationMixin._sample(Model(), prompts.to(backbone.device), None, settings, *hooks)

    def _fast_dllm(self, backbone: Backbone, prompts: Tensor, length: int, block: int, steps: int) -> None:
        """Its dual cache needs its own LLaDA class, which is built here at the same shape."""
        theirs = import_module("generate")
        if self._their_model is None:
            ours = backbone.model.config
            config = import_module("model.configuration_llada").LLaDAConfig(
                **{
                    "d_model": ours.hidden_size,
                    "n_layers": ours.num_hidden_layers,
                    "mlp_hidden_size": ours.intermediate_size,
                },
                **{
                    "n_heads": ours.num_attention_heads,
                    "n_kv_heads": ours.num_key_value_heads,
                    "max_sequence_length": 2048,
                },
                **{
                    "vocab_size": ours.vocab_size,
                    "embedding_size": ours.vocab_size,
                    "weight_tying": False,
                    "rope": True,
                },
                **{"block_type": "llama", "activation_type": "silu", "layer_norm_type": "rms", "include_bias": False},
                **{"init_device": str(backbone.device), "use_cache": False},
            )
            config.use_cache, config.train_max_sequence_length = False, 2048
            inner = import_module("model.modeling_llada")
            model = inner.LLaDAModel(inner.create_model_config_from_pretrained_config(config))
            self._their_model = theirs.LLaDAModelLM(config, model).to(backbone.dtype).eval()
            self._their_model.model.transformer.ff_out.weight.data[backbone.codec.mask_id] = 0  # or it might never end
        settings = {"steps": steps, "gen_length": length, "block_length": block, "mask_id": backbone.codec.mask_id}
        theirs.generate_with_dual_cache(self._their_model, prompts.to(backbone.device), **settings)
