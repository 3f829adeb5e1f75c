"""How fast a GPU or this CPU may run a model, at best and at worst."""

import math
import re
from typing import NamedTuple

import torch

from anchordlm.utils.devices import cpu_has_bfloat16
from anchordlm.utils.errors import InputError

# Nominal peak figures: dense TFLOPS in bfloat16, and GB/s of memory bandwidth.
GPUS = {
    "b200": (2250, 8000),
    "h200": (989, 4800),
    "h100": (989, 3350),
    "h100-pcie": (756, 2000),
    "a100": (312, 1555),
    "l40s": (362, 864),
    "a6000": (155, 768),
    "a40": (150, 696),
    "a10": (125, 600),
    "l4": (121, 300),
    "4090": (165, 1008),
    "3090": (71, 936),
}
_USUAL_GPU = "h100"
_GB_PER_TFLOP = 3  # the bandwidth that is assumed of a GPU that is known only by its TFLOPS


class Speed(NamedTuple):
    flops: float  # a second, in matrix products
    bandwidth: float  # bytes of weights that are read in a second
    layer: float  # seconds that a layer adds to a pass of any size


class Hardware(NamedTuple):
    name: str  # to follow the word "on"
    device: str  # cuda or cpu
    best: Speed
    worst: Speed


def find_hardware(device: str, gpu: str | None = None) -> Hardware:
    """Return the GPU that is named, or else the device that a recipe would run on here."""
    if gpu is not None:
        return _gpu(f"one {gpu} GPU" if _peak_of(gpu) else f"one GPU of {gpu} TFLOPS", *_named_peak(gpu))
    is_visible = device != "cpu" and torch.cuda.is_available()
    if is_visible and (peak := _peak_of(name := torch.cuda.get_device_name())):
        return _gpu(f"one {name}", *peak)
    if is_visible or device == "cuda":
        return _gpu(f"one {_USUAL_GPU.upper()}, as --gpu names no other", *GPUS[_USUAL_GPU])
    return _cpu(torch.get_num_threads(), cpu_has_bfloat16())


def _peak_of(name: str) -> tuple[float, float] | None:
    """Find a GPU by the words of its name, such as "NVIDIA H100 PCIe". The entry that matches most words wins."""
    words = set(re.findall(r"[a-z0-9]+", name.lower()))
    matches = [key for key in GPUS if words.issuperset(key.split("-"))]
    return GPUS[max(matches, key=len)] if matches else None


def _named_peak(name: str) -> tuple[float, float]:
    if peak := _peak_of(name):
        return peak
    if re.fullmatch(r"\d+(\.\d+)?", name) and 0 < (tflops := float(name)) < math.inf:
        return tflops, _GB_PER_TFLOP * tflops
    raise InputError(f"Unknown GPU '{name}'. Give --gpu its dense bfloat16 TFLOPS, or one of: {', '.join(GPUS)}.")


def _gpu(name: str, tflops: float, bandwidth: float) -> Hardware:
    """On an H200 the sampler reaches 50% of the peak, or 62% when compiled. A layer's launches take 1 ms there."""
    best = Speed(0.62e12 * tflops, 0.8e9 * bandwidth, 2e-4)
    return Hardware(name, "cuda", best, Speed(0.3e12 * tflops, 0.5e9 * bandwidth, 1.5e-3))


def _cpu(threads: int, has_bfloat16: bool) -> Hardware:
    """One core of an AMD EPYC runs a trunk at 54 GFLOPS in float32. Further cores add less than the first."""
    best = Speed((300e9 if has_bfloat16 else 80e9) * threads, 20e9 * threads**0.5, 1e-4)
    worst = Speed((60e9 if has_bfloat16 else 30e9) * threads**0.7, 5e9 * threads**0.5, 6e-4)
    return Hardware(f"this CPU, with {threads} thread{'s' * (threads > 1)}", "cpu", best, worst)
