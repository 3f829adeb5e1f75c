"""Whether a backbone's layers are compiled, and its passes recorded as CUDA graphs. docs/speed.md has the figures."""

import os
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from anchordlm.backbones.description import Description
from anchordlm.backbones.settings import Switch
from anchordlm.utils.errors import InputError

_WORTH_COMPILING = 10**9  # parameters; a smaller model's job may be over before compiling has paid
_DENSE = ("llama", "mistral", "ministral3", "qwen2", "qwen3")


def check_switches(checkpoint: Description, is_quantized: bool, compile: Switch, cuda_graphs: Switch) -> None:
    for name, switch in (("compile", compile), ("cuda_graphs", cuda_graphs)):
        if switch not in (True, False, None, "auto"):
            raise InputError(f"{name} must be True, False or 'auto', not {switch!r}.")
    if True in (compile, cuda_graphs) and checkpoint.family is None:
        raise InputError("compile and cuda_graphs are for the diffusion families, not for masked LMs. Turn them off.")
    if cuda_graphs is True and (is_quantized or "moe" in checkpoint.config.model_type):
        raise InputError("cuda_graphs can't record expert routing or quantized layers. Turn it off.")


def choose(
    checkpoint: Description, device: torch.device, size: int, is_quantized: bool, compile: Switch, cuda_graphs: Switch
) -> tuple[bool, Switch]:
    """For a model with `size` parameters. Graphs that stay `auto` are recorded for small batches only."""
    can_gain = device.type == "cuda" and not is_quantized and _is_plain(checkpoint)
    if compile == "auto":
        compile = can_gain and size >= _WORTH_COMPILING and _has_compiler(device)
    return bool(compile), (can_gain if cuda_graphs == "auto" else device.type == "cuda") and cuda_graphs


def in_words(is_compiled: bool, cuda_graphs: Switch) -> str:
    graphs = {True: "CUDA graphs", "auto": "CUDA graphs for small batches"}.get(cuda_graphs, "no CUDA graphs")
    return f"{'compiled' if is_compiled else 'not compiled'}, with {graphs}"


def compile_layers(model: Any) -> None:
    """The layers are alike, so one compilation serves for all of them."""
    for layer in next(child for child in model.base_model.children() if isinstance(child, torch.nn.ModuleList)):
        layer.compile(dynamic=True)
    model.has_compiled_layers = True


def _is_plain(checkpoint: Description) -> bool:
    """Expert routing, and rotary frequencies that depend on the length, wait for the device within a pass."""
    config = checkpoint.config
    is_dense = checkpoint.family is not None and config.model_type in _DENSE
    return is_dense and config.rope_parameters["rope_type"] not in ("dynamic", "longrope")


def _has_compiler(device: torch.device) -> bool:
    """Triton builds its launcher with a C compiler and Python's headers, which slim images lack."""
    has_c = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    return bool(find_spec("triton") and has_c and has_headers) and torch.cuda.get_device_capability(device) >= (7, 0)
