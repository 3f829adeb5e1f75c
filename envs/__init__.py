"""The built-in environments. Each is a function from options to `Splits`, and an entry point gives it its name."""

from typing import Annotated

from pydantic import Field

# The types of options that many environments take. `load_env` checks options against an environment's signature.
Count = Annotated[int, Field(gt=0)]
Share = Annotated[float, Field(ge=0, lt=1)]
