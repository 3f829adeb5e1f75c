"""The files of a Python project around a hole."""

from dataclasses import dataclass, field

Module = tuple[str, str, str]  # the name that it is imported by, its path in the project, and its source


@dataclass(frozen=True)
class Project:
    """An answer replaces the characters `start` to `end` of the file at `path`, and its tests import that file."""

    path: str
    start: int
    end: int
    modules: tuple[Module, ...] = field(repr=False)  # they run in the answer's process; that file is the first
    test_modules: tuple[Module, ...] = field(repr=False)  # they run in the judge, where the answer can't read them

    def filled(self, text: str) -> str:
        source = self.modules[0][2]
        return source[: self.start] + text + source[self.end :]
