"""Verifiers that take an answer out of a reply, and say more of it than right or wrong."""

from abc import ABC, abstractmethod

from anchordlm import Task
from anchordlm.rewards.sandbox.jobs import Verdict


class Verifier(ABC):
    """A task's `verifier`. Its settings name no cell, so `compare` asks it again about saved rollouts."""

    @abstractmethod
    def answer(self, text: str) -> str:
        """The part of a reply that is judged."""

    @abstractmethod
    def __call__(self, task: Task, text: str) -> Verdict: ...
