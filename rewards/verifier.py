"""Verifiers that take an answer out of a reply, and say more of it than right or wrong."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from anchordlm import Task
from anchordlm.rewards.sandbox.jobs import Verdict

# Only at the margin, since an indented fence belongs to a docstring or to a diff's context.
_BLOCK = re.compile(r"^```([^`\n]*)\n(.*?)(^```|\Z)", re.MULTILINE | re.DOTALL)


class Verifier(ABC):
    """A task's `verifier`. Its settings name no cell, so `compare` asks it again about saved rollouts."""

    @abstractmethod
    def answer(self, text: str) -> str:
        """The part of a reply that is judged."""

    @abstractmethod
    def __call__(self, task: Task, text: str) -> Verdict: ...


class Block(NamedTuple):
    tag: str
    code: str
    is_closed: bool


def blocks(text: str) -> Iterator[Block]:
    return (Block(tag.strip().lower(), code, bool(end)) for tag, code, end in _BLOCK.findall(text))
