"""Fake GPUs. A tensor stays in the CPU's memory, its storage is tagged with a GPU, and CUDA's rules on mixing apply.

`install` changes torch for the rest of the process, so only a process that conftest.py forks may call it.
"""

import os
import runpy
import sys
import threading
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.cuda.nccl
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from transformers.utils import import_utils

# This imports bitsandbytes, which would look for CUDA's own kernels if it saw a GPU.
from anchordlm.training import trl_grpo

CPU = torch.device("cpu")
FACTORIES = _device_constructors()
# These make the host wait for the device: they return a Python value, or a tensor whose shape depends on the data.
READS = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__", "__format__", "__repr__"),
    *("equal", "allclose", "is_nonzero", "nonzero", "argwhere", "masked_select", "bincount"),
    *("unique", "unique_consecutive"),
}
# These take tensors on any devices, and leave the first where it is.
CROSSING = {
    *("copy_", "_foreach_copy_", "expand_as", "view_as", "reshape_as", "tensor_split", "new_tensor"),
    *("__set__", "_has_compatible_shallow_copy_type", "backward"),
}
JOINS = {"cat", "concat", "stack"}  # unlike other operators, these take no CPU scalar beside a GPU's tensors
COLLECTIVES = {"all_gather", "all_gather_into_tensor", "all_gather_single", "all_reduce", "broadcast", "reduce"}
PLACE = {
    "device": lambda gpu: gpu,
    "is_cuda": lambda _: True,
    "is_cpu": lambda _: False,
    "get_device": lambda gpu: gpu.index,
}

machine = SimpleNamespace(gpus=0, reads=[], backend=None)
thread = threading.local()  # as in CUDA, each thread has its own current GPU, which is at first cuda:0


def current_gpu():
    return getattr(thread, "gpu", 0)


def resolve(device):
    """Return the device that a name or an index stands for. A GPU gets its index."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return CPU if device.type == "cpu" else device
    if (device.index or 0) >= machine.gpus:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return torch.device("cuda", current_gpu()) if device.index is None else device


def place(tensor):
    return getattr(tensor.untyped_storage(), "gpu", None) or tensor.device


def tensors_in(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def put(result, device):
    if device.type == "cuda":
        for tensor in tensors_in([result]):
            if not tensor.is_meta:
                tensor.untyped_storage().gpu = device
    return result


def common_device(name, tensors):
    """A CPU tensor with no dimensions may join a GPU's tensors, unless it is the one that is written to."""
    is_in_place = name in ("__iand__", "__ior__") or (name.endswith("_") and not name.endswith("__"))
    devices = {
        place(tensor)
        for index, tensor in enumerate(tensors)
        if tensor.dim() or place(tensor) != CPU or name in JOINS or (is_in_place and index == 0)
    }
    if len(devices) > 1 and any(device.type == "cuda" for device in devices):
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {found}")
    return devices.pop() if devices else CPU


def check_indexing(name, tensor, index, value=None):
    """Indices may be on the CPU or with the tensor. A value may come from elsewhere only into a slice."""
    home, is_gathered = place(tensor), False
    is_fill = name == "__setitem__" and not (isinstance(value, Tensor) and place(value) != CPU)
    for part in index if isinstance(index, tuple) else [index]:
        is_gathered |= isinstance(part, list | np.ndarray)
        for each in tensors_in([part.start, part.stop] if isinstance(part, slice) else [part]):
            is_number = each.dim() == 0
            is_gathered |= not is_number
            if not is_number and place(each) not in (CPU, home):
                raise RuntimeError(f"indices should be either on cpu or on the same device as the tensor ({home})")
            if place(each).type == "cuda" and (is_number or (each.dtype == torch.bool and not is_fill)):
                machine.reads.append(name)
    if isinstance(value, Tensor) and place(value) != home:
        if is_gathered and value.dim():
            common_device(name, [tensor, value])
        if home == CPU:
            machine.reads.append(name)


def move(name, tensor, *args, copy=False, **options):
    """Do the work of `to`, `cpu`, `cuda` and `type_as`."""
    target, dtype = options.get("device"), options.get("dtype")
    for value in args:
        if isinstance(value, Tensor):
            target, dtype = place(value), value.dtype
        elif isinstance(value, torch.dtype):
            dtype = value
        elif value is not None and not isinstance(value, bool):
            target = value
    if target is None:
        target = name if name in ("cpu", "cuda") else place(tensor)
    source, target = place(tensor), resolve(target)
    if source.type == "cuda" and target == CPU:
        machine.reads.append(name)
    return put(tensor.to(CPU if target.type == "cuda" else target, dtype, copy=copy or source != target), target)


def backend_of(group=None):
    return machine.backend if group in (None, dist.group.WORLD) else "gloo"


def check_call(name, device, args, kwargs):
    """Apply the rules that don't concern mixing tensors, and count any read."""
    if (generator := kwargs.get("generator")) is not None and generator.device.type != device.type != "meta":
        raise RuntimeError(f"Expected a '{device.type}' device type for generator but found '{generator.device.type}'")
    is_on_nccl = name in COLLECTIVES and backend_of(kwargs.get("group")) == "nccl"
    if is_on_nccl and device != resolve(int(os.environ["LOCAL_RANK"])):
        raise RuntimeError(f"NCCL takes tensors on this process's GPU, but {name} found {device}")
    if device.type != "cuda":
        return
    if name in ("numpy", "__array__"):
        raise TypeError(f"can't convert {device} device type tensor to numpy. Use Tensor.cpu() first.")
    has_counts = name == "repeat_interleave" and isinstance(args[-1], Tensor) and "output_size" not in kwargs
    if name in READS or has_counts or (name == "where" and len(args) == 1):
        machine.reads.append(name)


def made_on(name, func, tensors, args, kwargs):
    """Return the device of an operator's result."""
    if kwargs.get("device") is not None:
        device = resolve(kwargs["device"])
    elif name in ("tensor", "as_tensor", "asarray") and isinstance(args[0], Tensor):
        device = place(args[0])
    elif func in FACTORIES:
        device = CPU
    elif name in CROSSING or name in ("__getitem__", "__setitem__"):
        device = place(tensors[0])
    else:
        return common_device(name, tensors)
    is_read = name == "copy_" or func in FACTORIES
    if is_read and device == CPU and any(place(each).type == "cuda" for each in tensors):
        machine.reads.append(name)
    return device


class FakeCuda(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, kwargs or {}
        if name in ("__get__", "get_device"):
            name, device = func.__self__.__name__ if name == "__get__" else name, place(args[0])
            # Autograd makes gradients out of this mode's sight, so they are tagged here.
            return PLACE[name](device) if name in PLACE and device.type == "cuda" else put(func(*args), device)
        if name in ("device", "_parse_to"):
            return func(*([resolve(args[0]), *args[1:]] if args and type(args[0]) is int else args), **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return move(name, *args, **kwargs)
        if name == "pin_memory":
            if place(args[0]) != CPU:
                raise RuntimeError("only dense CPU tensors can be pinned")
            return args[0].clone()
        if name in ("__getitem__", "__setitem__"):
            check_indexing(name, *args)
        tensors = list(tensors_in([*args, *kwargs.values()]))
        device = made_on(name, func, tensors, args, kwargs)
        check_call(name, device, args, kwargs)
        if kwargs.get("device") is not None and device.type == "cuda":
            kwargs = kwargs | {"device": CPU}
        result = func(*args, **kwargs | {"pin_memory": False} if "pin_memory" in kwargs else kwargs)
        if name in ("as_tensor", "asarray") and place(result) != device:
            result = result.clone()  # it may share the memory of its source
        return put(result, device)


class Generator(torch.Generator):
    device = CPU

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.device = resolve(device)


def set_device(device):
    thread.gpu = resolve(device).index


@contextmanager
def using_device(device):
    before = current_gpu()
    set_device(device)
    try:
        yield
    finally:
        set_device(before)


def replace_cuda():
    """Give torch.cuda the answers of a machine with 80 GB cards. Random numbers come from the CPU's generator."""
    card = SimpleNamespace(name="Fake GPU", major=9, minor=0, total_memory=80 * 2**30)
    card.memory_clock_rate, card.memory_bus_width = 2_619_000, 5120
    constants = {
        **dict.fromkeys(["is_available", "is_initialized", "is_bf16_supported"], True),
        **dict.fromkeys(["init", "synchronize", "empty_cache", "reset_peak_memory_stats"]),
        **dict.fromkeys(["manual_seed", "manual_seed_all", "set_rng_state", "set_rng_state_all"]),
        **dict.fromkeys(["memory_allocated", "memory_reserved", "max_memory_allocated"], 2**20),
        "is_current_stream_capturing": False,
        "device_count": machine.gpus,
        "get_device_name": card.name,
        "get_device_capability": (card.major, card.minor),
        "get_device_properties": card,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "get_rng_state_all": [torch.zeros(16, dtype=torch.uint8)] * machine.gpus,
    }
    for name, value in constants.items():
        for module in (torch.cuda, torch.cuda.random):
            setattr(module, name, lambda *_, value=value, **__: value)
    torch.cuda.mem_get_info = lambda *_: (card.total_memory, card.total_memory)
    torch.cuda.current_device, torch.cuda.set_device, torch.cuda.device = current_gpu, set_device, using_device
    torch.accelerator.current_accelerator = lambda *_, **__: torch.device("cuda")
    torch.accelerator.current_device_index, torch.accelerator.set_device_index = current_gpu, set_device
    torch.accelerator.current_stream = lambda *_: SimpleNamespace(is_capturing=lambda: False)
    torch.Generator = Generator
    # Expert layers count their tokens with this, and only CUDA's kernel takes integers.
    torch.histc = lambda values, real=torch.histc, **options: real(values.float(), **options).to(values.dtype)
    for function in vars(import_utils).values():
        if hasattr(function, "cache_clear"):
            function.cache_clear()


def hide_triton():
    """TRL runs Triton's kernels wherever a CUDA build of torch has brought it along, and they need a real GPU."""
    for name, module in list(sys.modules.items()):
        if name.startswith("trl.") and "is_triton_available" in vars(module):
            module.is_triton_available, module._TRITON_AVAILABLE = lambda: False, False
    trl_grpo.can_build_triton_kernels = lambda: True  # none is built, so no compiler is needed


def replace_graphs():
    """Record CUDA graphs with the stand-in that their own tests use."""
    graph = runpy.run_path(str(Path(__file__).parents[1] / "denoising/test_cuda_graphs.py"))["FakeGraph"]
    graph.replay = lambda self, real=graph.replay: out_of_sight(real, self)
    torch.cuda.CUDAGraph, torch.cuda.graph = graph, lambda recorder, **_: recorder


def out_of_sight(function, *args):
    with torch._C.DisableTorchFunction():
        return function(*args)


def replace_autocast():
    """The CPU's autocast stands in for CUDA's."""
    start, is_enabled, dtype_of = torch.autocast.__init__, torch.is_autocast_enabled, torch.get_autocast_dtype
    torch.autocast.__init__ = lambda self, device_type, *args, **options: start(self, "cpu", *args, **options)
    torch.is_autocast_enabled, torch.get_autocast_dtype = lambda *_: is_enabled("cpu"), lambda _: dtype_of("cpu")


def replace_nccl():
    """Gloo stands in for NCCL, but a collective must still be given tensors on the process's own GPU."""
    start, c10d = dist.init_process_group, dist.distributed_c10d

    def start_gloo(backend=None, *args, device_id=None, **options):
        machine.backend = backend
        start("gloo", *args, **options)

    def gather_flat(output, tensor, *args, real, **options):
        return real(output.view(-1), tensor.reshape(-1), *args, **options)  # unlike NCCL, gloo compares the shapes

    dist.init_process_group, dist.get_backend = start_gloo, backend_of
    torch.cuda.nccl.version = lambda: (2, 28, 0)  # a collective that fails logs it
    for name in {"all_gather_into_tensor", "all_gather_single"} & set(dir(dist)):
        setattr(dist, name, partial(gather_flat, real=getattr(dist, name)))
    c10d._get_object_coll_device = lambda group=None: "cuda" if backend_of(group) == "nccl" else "cpu"


def group_by_device(lists, with_indices=False):
    """Group tensors for an optimizer's step as torch does in C++, where the tags can't be seen."""
    groups = {}
    for index, first in enumerate(lists[0]):
        columns, indices = groups.setdefault((first.device, first.dtype), ([[] for _ in lists], []))
        for column, tensors in zip(columns, lists, strict=True):
            column.extend(tensors[index : index + 1])
        indices.extend([index] if with_indices else [])
    return groups


def restore_storage(storage, location):
    """Give a loaded storage its GPU, which is the one that it was saved from unless `map_location` names another."""
    if location.startswith("cuda"):
        storage.gpu = resolve(location)
        return storage
    return None


def install(gpus):
    """Make this process, and each thread that it starts, see this many GPUs."""
    machine.gpus = gpus
    for replace in (replace_graphs, replace_cuda, replace_autocast, replace_nccl, hide_triton):
        replace()
    torch._C._group_tensors_by_device_and_dtype = group_by_device
    torch.serialization.register_package(0, lambda each: str(getattr(each, "gpu", "")) or None, restore_storage)

    def run_thread(self, real=threading.Thread._bootstrap_inner):
        with FakeCuda():
            real(self)

    threading.Thread._bootstrap_inner = run_thread
    FakeCuda().__enter__()
