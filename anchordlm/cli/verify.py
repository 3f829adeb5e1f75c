"""The `verify` command. It prints plain text, to be pasted into a bug report."""

import platform
from collections.abc import Iterator
from typing import Any

import torch

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.description import describe
from anchordlm.backbones.loading import load_backbone
from anchordlm.core.decoding import Decoding
from anchordlm.denoising.sampler import check_decoding
from anchordlm.utils.devices import dtype_name
from anchordlm.utils.text import visible
from anchordlm.workflows.run_identity import versions
from anchordlm.workflows.verify import FAULT, Findings, verify
from anchordlm.workflows.verify.samples import GENERAL, Sample

_SHOWN_REPLIES = 3


def show_verify(model: str, options: dict[str, Any], samples: list[Sample], decoding: Decoding) -> bool:
    """Returns whether there is a fault."""
    checkpoint = describe(model, options["family"], chat=options["chat"])
    check_decoding(decoding.over(checkpoint.decoding), checkpoint.codec, checkpoint.family is not None)
    backbone = load_backbone(model, **options, cuda_graphs=False)
    findings = verify(backbone, samples, decoding)
    family = checkpoint.family.name if checkpoint.family else "masked LM"
    print(visible("\n".join([*_setting(backbone, family, findings), "", *_findings(findings)])))
    if not findings.has_fault:
        print("\nNo fault was found.")
    elif samples is GENERAL and findings.checks[0].verdict == FAULT:
        print("\nIf this backbone knows only one kind of task, check it on that, as in --env generated.")
    elif all(check.name in ("template", "replies end") for check in findings.checks if check.verdict == FAULT):
        print("\nIf this is a base model, check it with --no-chat. If not, report the lines above as a bug.")
    else:
        print("\nDon't trust this backbone's results. Try another --family, or report the lines above as a bug.")
    return findings.has_fault


def _setting(backbone: Backbone, family: str, findings: Findings) -> Iterator[str]:
    codec, device, known = backbone.codec, backbone.device, versions()
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} {device.type}"
    mask = (
        "none" if codec.uniform_canvas else f"{codec.tokenizer.convert_ids_to_tokens(codec.mask_id)} ({codec.mask_id})"
    )
    yield f"model: {backbone.name}, revision {backbone.revision or 'unknown'}"
    yield f"run as: {family}, shift={codec.shift}, mask {mask}, {dtype_name(backbone.dtype)} on {hardware}"
    yield "decoding: " + " ".join(
        f"{key}={value}" for key, value in findings.decoding.model_dump(exclude_defaults=True).items()
    )
    yield "versions: " + ", ".join(f"{name} {known[name]}" for name in ("anchordlm", "torch", "transformers", "python"))


def _findings(findings: Findings) -> Iterator[str]:
    for check in findings.checks:
        yield f"{check.verdict:8}{check.name:13}{check.detail}"
    yield f"\n{'mode':14}{'tokens/s':>9}{'passes':>8}{'peak GiB':>10}{'same replies':>14}"
    for mode in findings.modes:
        memory = f"{mode.peak_memory / 2**30:.1f}" if mode.peak_memory else ""
        costs = f"{mode.tokens_per_second:9,.0f}{mode.forward_passes:8.1f}{memory:>10}"
        yield f"{mode.name:14}{costs}{mode.same_replies:14.0%}"
    for prompt, reply in findings.replies[:_SHOWN_REPLIES]:
        yield f"\nprompt: {prompt!r:.300}\nreply:  {reply!r}"
