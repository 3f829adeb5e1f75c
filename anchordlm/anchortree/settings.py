"""The settings of AnchorTree's weights."""

from pydantic import Field

from anchordlm.utils.validation import Settings


class AnchorTree(Settings):
    decay: float = Field(default=0.5, ge=0, le=4)
