"""Which tasks a policy has learned from. Only digests are kept, so a policy gives no task's text away."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from anchordlm.core.task import Splits, Task
from anchordlm.envs.decontamination import bare_prompt, marks, marks_to_store, report_learned, seen_before, wording
from anchordlm.utils.digests import digest
from anchordlm.utils.errors import InputError
from anchordlm.utils.storage import read_lines, write_lines

_FILE = "training_tasks.jsonl"
_SPLITS = ("train", "validation")
# A record without this key is from a release whose marks left a task's constraints out.
_WITH_CONSTRAINTS = digest(["marks with constraints"])


@dataclass
class TrainingTasks:
    splits: dict[str, str] = field(default_factory=dict)  # by the digest of a task's mark: train or validation

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Empty for a policy that recorded none, and for any other model."""
        if not cls.is_recorded_in(folder):
            return cls()
        if len(lines := read_lines(folder / _FILE)) != len(_SPLITS):
            raise InputError(
                f"{folder / _FILE} is cut short. Restore it, or delete it to go without the check of overlap."
            )
        return cls({mark: line["split"] for line in lines for mark in line["marks"]})

    @staticmethod
    def is_recorded_in(folder: Path) -> bool:
        return (folder / _FILE).is_file()

    def save(self, folder: Path) -> None:
        by_split = {split: sorted(key for key, its in self.splits.items() if its == split) for split in _SPLITS}
        write_lines(folder / _FILE, ({"split": split, "marks": known} for split, known in by_split.items()))

    def add(self, tasks: Sequence[Task], split: str = "train") -> None:
        if tasks and not self.splits:
            self.splits[_WITH_CONSTRAINTS] = split
        for key in map(digest, marks_to_store(tasks)):
            self.splits[key] = "train" if self.splits.get(key) == "train" else split

    def shared_with(self, splits: Splits, held_out: str) -> list[Task]:
        """The tasks of that split that it learned from. Validation tasks count only against a test split."""
        learned = _SPLITS if held_out == "test" else _SPLITS[:1]

        def is_known(task: Task, across_sets: bool) -> bool:
            bare = [] if _WITH_CONSTRAINTS in self.splits else [wording(bare_prompt(task))]
            return any(self.splits.get(digest(mark)) in learned for mark in (*marks(task, across_sets), *bare))

        return seen_before(splits, held_out, is_known)

    def left_out(self, splits: Splits, held_out: str, overlap: str, policy: str | None, env: str) -> set[str]:
        """The ids of the shared tasks, if `overlap` says to drop them. `policy` and `env` are names for the message."""
        return report_learned(self.shared_with(splits, held_out), held_out, overlap, f"the policy {policy}", env)
