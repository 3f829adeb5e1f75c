"""Time GRPO's groups with replies that end at about 40% of the canvas. benchmark_release.py runs this for each commit.

It prints the seconds and the texts as JSON. The weights are random, so a hook makes each reply end where it should.
"""

import argparse
import inspect
import json
from time import perf_counter
from typing import Any

import torch
from benchmark_sampler import Work, random_backbone, tokens, trunk

from anchordlm import Anchor, Decoding, denoise

WORK, END, GROUP = Work(rows=16, prompt=64, length=256, block=32, steps=8), 1, 8
ENDS = (0.36, 0.44)  # of the canvas, for each group


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape")
    parser.add_argument("job", choices=["trunk", "denoise"])
    options = parser.parse_args()
    backbone = random_backbone(options.shape, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    backbone.codec.end_id, backbone.codec.end_ids = END, frozenset([END])
    prompts = tokens(backbone, len(ENDS), WORK.prompt).to(backbone.device)
    ends = torch.tensor([WORK.prompt + int(share * WORK.length) for share in ENDS], device=backbone.device)
    ending = 50 * backbone.model.get_output_embeddings().weight[END]

    def end_replies(_trunk: Any, _args: Any, given: dict[str, Any], output: Any) -> None:
        group = (given["input_ids"][:, :1] == prompts[:, 0]).int().argmax(1)
        output.last_hidden_state[given["position_ids"] >= ends[group, None]] = ending

    def run(work: Work) -> list[str]:
        if options.job == "trunk":
            return trunk(backbone, work) or []
        texts = [" ".join(map(str, row)) for row in prompts.tolist() for _ in range(GROUP)][: work.rows]
        anchors = [[Anchor(str(10 + row), row)] for row in range(work.rows)]
        decoding = Decoding(length=work.length, block=work.block, steps=work.steps)
        stop = {"stop_early": True} if "stop_early" in inspect.signature(denoise).parameters else {}
        with backbone.model.base_model.register_forward_hook(end_replies, with_kwargs=True):
            return [rollout.text for rollout in denoise(backbone, texts, decoding, anchors, **stop)]

    def now() -> float:
        if backbone.device.type == "cuda":
            torch.cuda.synchronize()
        return perf_counter()

    run(WORK._replace(rows=2, length=WORK.block, steps=1))
    start, texts = now(), run(WORK)
    print(json.dumps({"seconds": now() - start, "texts": texts}))


if __name__ == "__main__":
    main()
