"""Put DiffusionGemma's layers on several GPUs, where one is too small for them."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from transformers import DiffusionGemmaForBlockDiffusion, PreTrainedConfig

from anchordlm.utils import distributed
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import log

_FILLED = 0.8  # of a GPU's free memory, by weights; the rest is for rollouts and a policy
_STACKS = ("model.encoder.language_model.layers", "model.decoder.layers")  # the same weights, so the same GPU


def device_map(config: PreTrainedConfig, device: torch.device, dtype: torch.dtype, to_train: bool = False) -> Any:
    """Under torchrun each process has its own GPU, and every nth after it."""
    if device.type != "cuda":
        return device
    ours = range(device.index, torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    room = {gpu: int(_FILLED * torch.cuda.mem_get_info(gpu)[0]) for gpu in ours}
    places = spread(config, dtype.itemsize, room)
    if len(gpus := set(places.values())) > 1:
        if to_train and distributed.size() > 1:
            raise InputError(
                f"The backbone needs {len(gpus)} GPUs, and several processes can train it only on one each. Fine-tune "
                "it in one process, without torchrun."
            )
        log.info("The backbone is spread over the GPUs %s.", ", ".join(map(str, sorted(gpus))))
    return places if len(gpus) > 1 else device


def spread(config: PreTrainedConfig, width: int, room: Mapping[Any, int]) -> dict[str, Any]:
    """Each module's device. `room` has the bytes of each, and the first also takes all that is no layer."""
    with torch.device("meta"):
        model = DiffusionGemmaForBlockDiffusion(config)  # type: ignore[arg-type]
    layers = [width * sum(weight.numel() for weight in layer.parameters()) for layer in model.model.decoder.layers]
    devices, total = list(room), width * model.num_parameters()
    leaves = (
        name for name, module in model.named_modules() if not name.startswith(_STACKS) and not [*module.children()]
    )
    places = {name: devices[0] for name in leaves if ".vision_tower" not in name}
    places["model.encoder.vision_tower"], left = devices[0], room[devices[0]] - total + sum(layers)
    for index, size in enumerate(layers):
        while left < size:
            if not (devices := devices[1:]):
                raise InputError(
                    f"The backbone's weights take {total / 2**30:.1f} GiB, and this process's GPUs have room for "
                    f"{sum(room.values()) / 2**30:.1f}. Show it more GPUs, or start fewer processes."
                )
            left = room[devices[0]]
        places |= {f"{stack}.{index}": devices[0] for stack in _STACKS}
        left -= size
    return places
