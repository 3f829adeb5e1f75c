"""The one engine that training and evaluation both travel: tasks and anchors -> rollouts -> grades."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from anchordlm import rewards
from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.loading import load_backbone
from anchordlm.backbones.settings import BackboneSettings
from anchordlm.core.canvas import Anchor, Rollout
from anchordlm.core.decoding import Decoding
from anchordlm.core.task import Task
from anchordlm.denoising.sampler import stream
from anchordlm.recipes.schema import Recipe
from anchordlm.rewards.grader import Grade, Grader

_FEWEST_ROWS = 8  # splitting a smaller batch, to overlap its tests, would leave a GPU idle
_TESTING = ThreadPoolExecutor(1, "anchordlm-tests")


@dataclass(frozen=True)
class RolloutEngine:
    backbone: Backbone
    decoding: Decoding
    grader: Grader
    batch_size: int | None

    @property
    def overlaps(self) -> bool:
        """On a CPU, tests would only take the cores from the backbone."""
        return self.backbone.device.type != "cpu"

    def with_decoding(self, **changes: Any) -> "RolloutEngine":
        return replace(self, decoding=self.decoding.model_copy(update=changes))

    def denoise(
        self, tasks: Sequence[Task], anchors: Sequence[Sequence[Anchor]], seeds: Sequence[int]
    ) -> list[Rollout]:
        """Each batch's tests run while the next batch is denoised, and `grade` finds their verdicts remembered."""
        done: dict[int, Rollout] = {}
        testing = []
        halved = max(_FEWEST_ROWS, -(-len(tasks) // 2)) if self.overlaps else None
        for batch in stream(self.backbone, tasks, self.decoding, anchors, seeds, self.batch_size or halved):
            done |= batch
            if self.overlaps and len(done) < len(tasks):
                texts = [rollout.text for rollout in batch.values()]
                testing.append(_TESTING.submit(rewards.verdicts, [tasks[index] for index in batch], texts))
        for future in testing:
            future.exception()  # waits; `grade` meets any error again, and reports it
        return [done[index] for index in range(len(tasks))]

    def grade(self, tasks: Sequence[Task], rollouts: Sequence[Rollout]) -> list[Grade]:
        return self.grader.grade(tasks, [each.anchors for each in rollouts], [each.text for each in rollouts])


def open_engine(recipe: Recipe, grader: Grader) -> RolloutEngine:
    return load_engine(recipe.backbone, recipe.device, recipe.decoding, grader)


def load_engine(settings: BackboneSettings, device: str, decoding: Decoding, grader: Grader) -> RolloutEngine:
    speed: dict[str, Any] = {"compile": settings.compile, "cuda_graphs": settings.cuda_graphs}
    backbone = load_backbone(settings.model, device, settings.dtype, **settings.options, **speed)
    return RolloutEngine(backbone, decoding, grader, settings.batch_size)
