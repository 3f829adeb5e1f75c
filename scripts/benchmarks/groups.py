"""Time GRPO's groups, whose replies end at 40% of the canvas, beside the trunk on the whole canvas.

    scripts/benchmark groups smollm2

The weights are random, so a hook makes each reply end where it should.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any

import torch

from anchordlm import Anchor, Decoding, denoise
from benchmarks.common import add_rounds, print_times, seconds_of, take_turns
from benchmarks.random_backbone import Workload, add_shape, as_prompts, random_backbone, random_tokens, run_trunk

WORK = Workload(rows=16, prompt=64, length=256, block=32, steps=8)
END_ID, GROUP_SIZE = 1, 8
ENDS = (0.36, 0.44)  # where each group's replies end, as a share of the canvas


def add_arguments(parser: ArgumentParser) -> None:
    add_shape(parser)
    add_rounds(parser, 3)


def run(options: Namespace) -> None:
    backbone = random_backbone(options.shape, options.device)
    backbone.codec.end_id, backbone.codec.end_ids = END_ID, frozenset([END_ID])
    prompts = random_tokens(backbone, len(ENDS), WORK.prompt).to(backbone.device)
    ends = torch.tensor([WORK.prompt + int(share * WORK.length) for share in ENDS], device=backbone.device)
    predicts_end = 50 * backbone.model.get_output_embeddings().weight[END_ID]
    replies: list[str] = []

    def end_replies(_trunk: Any, _args: Any, given: dict[str, Any], output: Any) -> None:
        group = (given["input_ids"][:, :1] == prompts[:, 0]).int().argmax(1)
        output.last_hidden_state[given["position_ids"] >= ends[group, None]] = predicts_end

    def roll_out(work: Workload, window: int | None = None) -> None:
        texts = [text for text in as_prompts(prompts) for _ in range(GROUP_SIZE)][: work.rows]
        anchors = [[Anchor(str(10 + row), row)] for row in range(work.rows)]
        decoding = Decoding(length=work.length, block=work.block, steps=work.steps, window=window)
        with backbone.model.base_model.register_forward_hook(end_replies, with_kwargs=True):
            replies[:] = [rollout.text for rollout in denoise(backbone, texts, decoding, anchors, stop_early=True)]

    jobs: dict[str, Callable[[Workload], None]] = {"trunk": partial(run_trunk, backbone), "ours": roll_out}
    jobs["ours, with a window of one block"] = partial(roll_out, window=WORK.block)
    for job in jobs.values():
        job(WORK._replace(rows=2, length=WORK.block, steps=1))  # a warm-up
    timed = {name: partial(seconds_of, partial(job, WORK)) for name, job in jobs.items()}
    print_times(str(WORK), take_turns(timed, options.rounds))
    print(f"A reply has {fmean(len(reply.split()) for reply in replies):.0f} tokens on average.")
