"""The fake device against CUDA's rules, and faults that are planted in training."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from anchordlm import load_recipe, train_backbone
from anchordlm.utils import distributed

# In each expression `host`, `first` and `second` hold 0, 1 and 2, on the CPU, cuda:0 and cuda:1.
LANDS_ON = {
    "first + host[1]": "cuda:0",
    "host[1] * second": "cuda:1",
    "second[host]": "cuda:1",
    "host[first[1]]": "cpu",
    "host.clone().copy_(first)": "cpu",
    "first.to(second)": "cuda:1",
    "first.to(1)": "cuda:1",
    "host.cuda()": "cuda:0",
    "second.new_zeros(2)": "cuda:1",
    "torch.zeros_like(second, device='cpu')": "cpu",
    "torch.tensor([first[0], first[1]])": "cpu",
    "torch.as_tensor(host, device='cuda:1')": "cuda:1",
    "second.sort().indices": "cuda:1",
    "torch.rand(2, device='cuda', generator=torch.Generator('cuda'))": "cuda:0",
    "pickle.loads(pickle.dumps(second))": "cuda:1",
}
REFUSED = {
    "first + host": "same device",
    "first + second": "same device",
    "first[1] + host": "same device",
    "first + second[1]": "same device",
    "host[1].clone().add_(first[1])": "same device",
    "torch.stack([first[1], host[1]])": "same device",
    "first.gather(0, host)": "same device",
    "first.clone().__setitem__(host, host)": "same device",
    "host[first]": "indices should be",
    "first[second]": "indices should be",
    "first.numpy()": "to numpy",
    "first.pin_memory()": "can be pinned",
    "torch.rand(2, device='cuda', generator=torch.Generator())": "for generator",
    "torch.rand(2, generator=torch.Generator('cuda'))": "for generator",
    "host.to('cuda:2')": "invalid device ordinal",
}
READS = {
    **dict.fromkeys(["first.tolist()", "first.cpu()", "bool(first[1])", "first.nonzero()", "first[first > 0]"], 1),
    **dict.fromkeys(["first[: first[1]]", "first.repeat_interleave(first)", "host.clone().copy_(first)"], 1),
    **dict.fromkeys(["host.tolist()", "first[first]", "first[host > 0]", "first.where(first > 0, 0)", "len(first)"], 0),
}


def check_rules():
    host, reads = torch.arange(3), sys.modules["device"].machine.reads
    names = {"torch": torch, "pickle": pickle, "host": host, "first": host.to("cuda:0"), "second": host.to("cuda:1")}
    assert {code: str(eval(code, names).device) for code in LANDS_ON} == LANDS_ON
    for code, message in REFUSED.items():
        with pytest.raises((RuntimeError, TypeError), match=message):
            eval(code, names)
    for code, count in READS.items():
        reads.clear()
        eval(code, names)
        assert len(reads) == count, code
    assert not host.is_cuda

    layer = torch.nn.Linear(3, 1).to("cuda:1")
    layer(names["second"].float()).backward()
    assert layer.weight.grad.device == torch.device("cuda:1")

    torch.cuda.set_device(1)
    with ThreadPoolExecutor() as pool:
        assert (host.cuda().device.index, pool.submit(lambda: host.cuda().device.index).result()) == (1, 0)


def test_it_keeps_cudas_rules_and_stays_in_its_own_process(on_fake_gpus):
    on_fake_gpus(check_rules, gpus=2)
    assert not torch.cuda.is_available() and not torch.overrides.has_torch_function([torch.zeros(1)])


def plant_faults(recipe):
    distributed.start("cuda")
    with pytest.raises(RuntimeError, match="NCCL takes tensors on this process's GPU"):
        dist.all_reduce(torch.ones(1))
    reads = sys.modules["device"].machine.reads
    assert distributed.gather(distributed.rank()) == [0, 1] and not reads  # Python objects stay off the GPUs

    def assume_the_first_gpu(module, _, states):
        return states + torch.zeros(1, device="cuda:0") if isinstance(module, torch.nn.Embedding) else None

    torch.nn.modules.module.register_module_forward_hook(assume_the_first_gpu)
    train_backbone(load_recipe(recipe, ["device=cuda"]), "run")


def test_a_fault_in_training_that_only_the_second_process_meets_fails_the_test(on_fake_gpus, debug_recipe):
    with pytest.raises(pytest.fail.Exception, match="add found cuda:0 and cuda:1"):
        on_fake_gpus(plant_faults, debug_recipe, gpus=2, processes=2)
