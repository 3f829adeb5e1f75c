"""Choose the device and dtype."""

import os
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch

from anchordlm.utils.errors import InputError, suggest

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# On a CPU, a model with a smaller hidden size than this gains little from bfloat16.
_MIN_WIDTH_FROZEN, _MIN_WIDTH_TRAINED = 64, 512
_KEEPS_FLOAT32 = ContextVar("keeps_float32", default=False)


def pick_device(device: str | torch.device | None = None) -> torch.device:
    """Check a device's name, or choose a GPU if there is one.

    A GPU always gets its index, because weights load in other threads, where plain "cuda" would mean the first GPU.
    """
    if device is None or device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except RuntimeError:
        raise InputError(f"Unknown device '{device}'. Use cpu, cuda, or one such as cuda:1.") from None
    if chosen.type == "cuda" and not torch.cuda.is_available():
        raise InputError(
            f"The device is cuda, but torch sees no GPU ({_why_no_gpu()}). Install a CUDA build of torch that the "
            "driver supports (nvidia-smi shows the newest), or set device=cpu."
        )
    if chosen.type == "mps" and not torch.backends.mps.is_available():
        raise InputError("The device is mps, but torch sees none. Use cpu.")
    return torch.device("cuda", torch.cuda.current_device()) if str(chosen) == "cuda" else chosen


def _why_no_gpu() -> str:
    """Quote torch's own error, which tells a missing driver from an old one, or from a build for the CPU."""
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        return f"torch {torch.__version__}: {str(error).partition('. ')[0]}"
    return "none is visible"


def pick_dtype(
    device: torch.device, dtype: str | torch.dtype | None = None, config: Any = None, *, training: bool = False
) -> torch.dtype:
    """Check a dtype's name or, for `auto`, choose bfloat16 where it is faster for a model with this config.

    With no dtype at all, the caller is a script that may go on to train the model, so the choice is as for training.
    """
    if isinstance(dtype, torch.dtype):
        dtype = dtype_name(dtype)
    if dtype is None or dtype == "auto":
        width = getattr(config.get_text_config(), "hidden_size", None) if config else None
        min_width = _MIN_WIDTH_TRAINED if training or dtype is None else _MIN_WIDTH_FROZEN
        if device.type == "cpu" and width and width < min_width:
            return torch.float32
        return torch.bfloat16 if _has_fast_bfloat16(device) else torch.float32
    if dtype not in DTYPES:
        raise InputError(f"Unknown dtype '{dtype}'. {suggest(dtype, DTYPES)}")
    return DTYPES[dtype]


@contextmanager
def float32_on_cpu(applies: bool = True) -> Iterator[None]:
    """Make the dtype `auto` mean float32 on any CPU, for the length of the block."""
    token = _KEEPS_FLOAT32.set(applies or _KEEPS_FLOAT32.get())
    try:
        yield
    finally:
        _KEEPS_FLOAT32.reset(token)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and not _KEEPS_FLOAT32.get() and cpu_has_bfloat16()


def can_build_triton_kernels() -> bool:
    """Whether there are a C compiler and Python's headers, which Triton needs and slim images lack."""
    has_c = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return bool(has_c) and Path(sysconfig.get_path("include"), "Python.h").exists()


def cpu_has_bfloat16() -> bool:
    """Whether the CPU has AVX512-BF16, as every CPU with AMX does. Emulated bfloat16 is far slower than float32."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
