"""Choose the device and dtype."""

import torch

from anchordlm.utils.errors import InputError, suggest

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def pick_device(device: str | torch.device | None = None) -> torch.device:
    """A GPU always gets its index: weights load in other threads, where plain "cuda" would mean the first."""
    if device is None or device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except RuntimeError:
        raise InputError(f"Unknown device '{device}'. Use cpu, cuda, or one such as cuda:1.") from None
    if chosen.type == "cuda" and not torch.cuda.is_available():
        raise InputError("The device is cuda, but torch sees no GPU. Use cpu, or install a CUDA build of torch.")
    if chosen.type == "mps" and not torch.backends.mps.is_available():
        raise InputError("The device is mps, but torch sees none. Use cpu.")
    return torch.device("cuda", torch.cuda.current_device()) if str(chosen) == "cuda" else chosen


def pick_dtype(device: torch.device, dtype: str | torch.dtype | None = None) -> torch.dtype:
    """bfloat16 on a GPU that has it. Otherwise float32, since many CPUs only emulate bfloat16, very slowly."""
    if isinstance(dtype, torch.dtype):
        dtype = str(dtype).removeprefix("torch.")
    if dtype is None or dtype == "auto":
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float32
    if dtype not in DTYPES:
        raise InputError(f"Unknown dtype '{dtype}'. {suggest(dtype, DTYPES)}")
    return DTYPES[dtype]
