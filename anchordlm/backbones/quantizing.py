"""The ways to load a backbone in fewer bits.

bitsandbytes' 4bit and 8bit save memory. torchao's int8 and fp8 round the activations too, with a scale for each token
and each output, so that the matrix products themselves run in 8 bits.
"""

from importlib.util import find_spec
from typing import Any, get_args

import torch
from transformers import BitsAndBytesConfig, PreTrainedModel, TorchAoConfig

from anchordlm.backbones.settings import Quantize
from anchordlm.utils.errors import InputError

TORCHAO = ("int8", "fp8")


def check_quantize(quantize: str | None) -> None:
    if quantize is None:
        return
    if quantize not in get_args(Quantize):
        raise InputError(f"quantize must be '4bit', '8bit', 'int8' or 'fp8', not {quantize!r}.")
    library, extra = ("torchao", "torchao") if quantize in TORCHAO else ("bitsandbytes", "quantize")
    if not find_spec(library):
        raise InputError(f"quantize={quantize} needs {library}. Install it, or anchordlm's extra `{extra}`.")


def quantization_config(quantize: Quantize, device: torch.device, dtype: torch.dtype) -> Any:
    """Return what `from_pretrained` takes. It quantizes the linear layers but for the head, as it loads them."""
    if quantize == "4bit":
        return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    if quantize == "8bit":
        return BitsAndBytesConfig(load_in_8bit=True)
    if quantize == "fp8" and not (_has_fp8(device) and dtype == torch.bfloat16):
        raise InputError(
            "quantize=fp8 needs the dtype bfloat16 and a GPU of compute capability 8.9 or more, such as an H100 or an "
            "RTX 4090. On another device, use int8."
        )
    from torchao import quantization as ao

    # torchao would otherwise turn on a slow search for kernels, in all that this process compiles.
    if quantize == "int8":
        return TorchAoConfig(ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
    # With one scale for a whole batch, a row's result would depend on its neighbours.
    rows = ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow(), set_inductor_config=False)
    return TorchAoConfig(rows)


def _has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def limit_packed_kernel(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Turn off bitsandbytes' AVX512-BF16 kernel where it doesn't apply: it needs bfloat16 and whole tiles."""
    layer: Any
    for layer in model.modules():
        if getattr(layer, "support_avx512bf16_for_cpu", False):
            has_whole_tiles = layer.out_features % 32 == layer.in_features % layer.weight.blocksize == 0
            layer.support_avx512bf16_for_cpu = has_whole_tiles and dtype == torch.bfloat16
