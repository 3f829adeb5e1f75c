"""What a policy may propose."""

from pydantic import Field

from anchordlm.utils.validation import Settings


class AnchorLimits(Settings):
    max_anchors: int = Field(default=1, gt=0)
    max_tokens: int = Field(default=6, gt=0)
    bar_answer: bool = Field(default=False, repr=False)  # stored comparisons name their probes by the repr
