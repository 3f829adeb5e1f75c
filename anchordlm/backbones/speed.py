"""Whether a backbone's layers are compiled, and its passes recorded as CUDA graphs. docs/speed.md has the figures."""

import os
import shutil
from importlib.util import find_spec
from typing import Any

import torch

from anchordlm.backbones.description import Description
from anchordlm.backbones.settings import Switch
from anchordlm.utils.errors import InputError

_WORTH_COMPILING = 10**9  # parameters; a smaller model's job may be over before compiling has paid


def check_switches(checkpoint: Description, is_quantized: bool, compile: Switch, cuda_graphs: Switch) -> None:
    for name, switch in (("compile", compile), ("cuda_graphs", cuda_graphs)):
        if switch not in (True, False, None, "auto"):
            raise InputError(f"{name} must be True, False or 'auto', not {switch!r}.")
    if True in (compile, cuda_graphs) and checkpoint.family is None:
        raise InputError("compile and cuda_graphs are for the diffusion families, not for masked LMs. Turn them off.")
    if cuda_graphs is True and not _is_plain(checkpoint, is_quantized):
        raise InputError("cuda_graphs can't record expert routing or quantized layers. Turn it off.")


def choose(
    checkpoint: Description, device: torch.device, size: int, is_quantized: bool, compile: Switch, cuda_graphs: Switch
) -> tuple[bool, Switch]:
    """For a model with `size` parameters. Graphs that stay `auto` are recorded for small batches only."""
    can_gain = device.type == "cuda" and _is_plain(checkpoint, is_quantized)
    if compile == "auto":
        compile = can_gain and size >= _WORTH_COMPILING and _has_compiler()
    return bool(compile), can_gain and cuda_graphs


def in_words(is_compiled: bool, cuda_graphs: Switch) -> str:
    graphs = {True: "CUDA graphs", "auto": "CUDA graphs for small batches"}.get(cuda_graphs, "no CUDA graphs")
    return f"{'compiled' if is_compiled else 'not compiled'}, with {graphs}"


def compile_layers(model: Any) -> None:
    """The layers are alike, so one compilation serves for all of them."""
    for layer in model.base_model.layers:
        layer.compile(dynamic=True)
    model.has_compiled_layers = True


def _is_plain(checkpoint: Description, is_quantized: bool) -> bool:
    return checkpoint.family is not None and not is_quantized and "moe" not in checkpoint.config.model_type


def _has_compiler() -> bool:
    """Triton builds its launcher with a C compiler, which slim images lack."""
    return bool(find_spec("triton") and (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")))
