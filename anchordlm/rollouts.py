"""The one road that training and evaluation both travel: tasks and anchors -> rollouts -> grades."""

from collections.abc import Sequence
from dataclasses import dataclass

from anchordlm.backbones.backbone import Backbone
from anchordlm.canvas import Anchor, Rollout
from anchordlm.denoising.decoding import Decoding
from anchordlm.denoising.sampler import denoise
from anchordlm.grading import Grade, Grader
from anchordlm.task import Task


@dataclass(frozen=True)
class Road:
    backbone: Backbone
    decoding: Decoding
    grader: Grader
    batch_size: int

    def denoise(
        self, tasks: Sequence[Task], anchors: Sequence[Sequence[Anchor]], seeds: Sequence[int]
    ) -> list[Rollout]:
        return denoise(self.backbone, tasks, self.decoding, anchors, seeds, batch_size=self.batch_size)

    def grade(self, tasks: Sequence[Task], rollouts: Sequence[Rollout]) -> list[Grade]:
        return self.grader.grade(tasks, [each.anchors for each in rollouts], [each.text for each in rollouts])
