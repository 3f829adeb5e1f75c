"""Coordinate the processes that torchrun or `accelerate launch` starts. Each function also works with just one."""

import atexit
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from anchordlm.utils.devices import pick_device
from anchordlm.utils.errors import InputError, RewardError, StorageError
from anchordlm.utils.storage import read_lines

Item = TypeVar("Item")
Result = TypeVar("Result")
_TIMEOUT = timedelta(hours=2)  # one process may wait this long for another's rollouts


def start(device: str) -> None:
    """Join the other processes, if there are any, and take this one's GPU."""
    on_gpu = pick_device(device).type == "cuda"
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or dist.is_initialized():
        return
    if on_gpu:
        if (local := int(os.environ["LOCAL_RANK"])) >= torch.cuda.device_count():
            raise InputError(f"There are more processes than the {torch.cuda.device_count()} GPUs. Start one for each.")
        torch.cuda.set_device(local)
    dist.init_process_group("nccl" if on_gpu else "gloo", timeout=_TIMEOUT)
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if size() > 1 else 0


def is_main() -> bool:
    return rank() == 0


def gather(value: Item) -> list[Item]:
    """Return every process's value, in order of rank. All processes must call it."""
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value, _on_host(dist.group.WORLD))
    return values


@cache
def _on_host(world: Any) -> Any:
    """Return a group for Python objects. NCCL would copy them to each GPU, and a run's menus can take gigabytes."""
    return world if dist.get_backend(world) == "gloo" else dist.new_group(backend="gloo", timeout=_TIMEOUT)


def on_main(action: Callable[[], Any], share: bool = False) -> Any:
    """Run `action` on the main process, between two barriers. With `share`, the others get its result too."""
    gather(None)
    result = [on_each(lambda: action() if is_main() else None)]
    if share and size() > 1:  # gathering would set aside the result's size for every process, on each of them
        dist.broadcast_object_list(result, 0, _on_host(dist.group.WORLD))
    return result[0]


def on_each(action: Callable[[], Any]) -> Any:
    """Run `action` on every process, and return this one's result. If it fails on one, all of them raise."""
    results = []
    _run_and_gather(lambda: results.append(action()))  # it returns None, so no result is sent
    return results[0]


def check_same(value: Any, what: str) -> None:
    """Raise unless all processes have the same value. Otherwise one's work could be saved under another's name."""
    if any(theirs != value for theirs in gather(value)):
        raise InputError(f"The processes have read different {what}. Give each the same files, and run it again.")


def exists(path: Path) -> bool:
    """Whether the main process sees a path. A shared file system may show the others an older state."""
    return on_main(path.exists, share=True)


def saved_lines(path: Path) -> list[dict[str, Any]]:
    """Read a JSON Lines file on the main process, and give all processes its records. A missing file has none."""
    return on_main(lambda: read_lines(path) if path.exists() else [], share=True)


def share_out(work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]) -> list[Result]:
    """Split the items among the processes, and give every process all the results, in the items' order."""
    count = size()
    ours = items[rank() :: count] if count > 1 else items
    parts = _run_and_gather(lambda: work(ours) if ours else [])
    return [parts[index % count][index // count] for index in range(len(items))]


def _run_and_gather(action: Callable[[], Any]) -> list[Any]:
    """Run `action` on every process and gather the results. A failure is raised on all, so none is left waiting."""
    result, failure = None, None
    try:
        result = action()
    except Exception as error:
        failure = error
    kind = type(failure) if isinstance(failure, RewardError | StorageError) else InputError
    outcomes = gather((result, failure and kind(str(failure))))
    if failure:
        raise failure
    if theirs := next((each for _, each in outcomes if each), None):
        raise theirs
    return [each for each, _ in outcomes]
