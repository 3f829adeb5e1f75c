"""Errors, logging, files, devices, processes, the hub, seeds and plug-in lookup."""

import logging
import os

_CPU_KERNEL = "kernels-community/quantization-bitsandbytes"
_KERNELS_KEPT = "64"  # several times the shapes of one pass


def limit_cpu_kernels() -> None:
    """Keep few of the kernels that torch compiles on a CPU. This must run before the first product in bfloat16.

    Each shape of a product gets a kernel of half a megabyte, and two caches keep the last 1,024. The rows of our
    passes vary, so the kernels pile up between freed tensors, and the heap can neither reuse that room nor shrink.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, _KERNELS_KEPT)


def stop_unasked_requests() -> None:
    """Keep other libraries from contacting the hub unasked. This must run before they are imported."""
    # The hub library reads this when it is imported, and TRL pings the hub unless it is set.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # On a CPU with AVX512-BF16, importing bitsandbytes fetches a kernel from the hub. Told to look for it where there
    # is none, it uses its own kernel, and logs a warning that is of no use to anyone.
    if _CPU_KERNEL not in (overrides := os.environ.get("LOCAL_KERNELS", "")):
        os.environ["LOCAL_KERNELS"] = f"{overrides}:{_CPU_KERNEL}=no-such-folder".removeprefix(":")
    logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(
        lambda record: "from kernels-community" not in record.getMessage()
    )
