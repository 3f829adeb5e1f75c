"""A person's Python file as a draft: its task, its diff and its saving. Nothing here imports torch."""

import io
import os
import re
import shutil
import tokenize
from collections import Counter
from dataclasses import dataclass, replace
from difflib import SequenceMatcher, diff_bytes, unified_diff
from pathlib import Path, PurePosixPath
from typing import Self

from anchordlm.core.task import Project, Task
from anchordlm.envs.drafts import PROMPT
from anchordlm.envs.python_project.files import File, ProjectFiles
from anchordlm.rewards.execution import verdicts
from anchordlm.rewards.parsing import is_valid, syntax_error
from anchordlm.rewards.programs import program
from anchordlm.rewards.sandbox.protocol import Status, Verdict
from anchordlm.rewards.tries import Try, try_examples
from anchordlm.utils.errors import InputError
from anchordlm.utils.files import reading_text
from anchordlm.utils.storage import atomic

MAX_BYTES = 150_000  # the sandbox takes 200,000 characters, and edits need room
_ROOT_MARKS = ("pyproject.toml", "pytest.ini", "pytest.toml", "setup.cfg", "setup.py", "tox.ini")
_LINE = re.compile(r"(?!\Z)([^\r\n]*)(\r\n|\r|\n|\Z)")  # with its line break, as Python's compiler reads it
_IMPORT = re.compile(r"^[ \t]*((?:from [\w.]+ )?import (?:\([^()]*\)|.*))", re.MULTILINE)


@dataclass(frozen=True)
class SourceFile:
    """A Python file as it was when it was read."""

    path: Path
    content: bytes

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.is_file():
            raise InputError(
                f"{path} is a folder. Name a file in it." if path.is_dir() else f"There is no file {path}."
            )
        if path.suffix != ".py":
            raise InputError(f"{path} isn't a Python file, whose name ends in .py.")
        with reading_text(path), path.open("rb") as stream:
            file = cls(path, stream.read(MAX_BYTES + 1))
        if len(file.content) > MAX_BYTES:
            raise InputError(
                f"{path} is over the limit of {MAX_BYTES:,} bytes. Move the part at fault to its own file."
            )
        try:
            is_empty = not file.text.strip()
        except (SyntaxError, UnicodeError, LookupError):
            raise InputError(
                f"{path} is neither UTF-8 nor in an encoding that it declares. Save it as UTF-8."
            ) from None
        if is_empty:
            raise InputError(f"{path} is empty.")
        return file

    @property
    def encoding(self) -> str:
        """The encoding that Python reads it in, which also stands for any byte-order mark."""
        return tokenize.detect_encoding(iter(self.content.splitlines(keepends=True)).__next__)[0]

    @property
    def text(self) -> str:
        """What the models read: every line ends in a plain line break."""
        return "".join(f"{line}\n" for line, _ in self._lines())

    def _lines(self) -> list[tuple[str, str]]:
        return _LINE.findall(self.content.decode(self.encoding))

    def revised(self, text: str) -> Self:
        """Return the file with a new text, in its own encoding. Lines that stay keep their own line breaks."""
        old, new = self._lines(), [line for line, _ in _LINE.findall(text)]
        usual = Counter(end for _, end in old if end).most_common(1) or [("\n", 0)]
        ends = [usual[0][0]] * len(new)
        for _, start, stop, first, last in SequenceMatcher(None, [line for line, _ in old], new).get_opcodes():
            for (_, end), index in zip(old[start:stop], range(first, last), strict=False):
                ends[index] = end or ends[index]
        if ends and not old[-1][1]:
            ends[-1] = ""
        return replace(self, content="".join(map(str.__add__, new, ends)).encode(self.encoding, "backslashreplace"))

    @property
    def diff_folder(self) -> Path:
        """The working folder, or the nearest above it that holds the file, since a diff's path can't lead upwards."""
        return Path(os.path.commonpath([Path.cwd(), self.path.resolve()]))

    def diff(self, revised: Self) -> bytes:
        """Return a unified diff, for `git apply` or `patch -p1` in `diff_folder`."""
        name = os.fsencode(self.path.resolve().relative_to(self.diff_folder))
        name += b"\t" * (b" " in name)
        before, after = (io.BytesIO(file.content).readlines() for file in (self, revised))
        lines = diff_bytes(unified_diff, before, after, b"a/" + name, b"b/" + name)
        return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)

    def check_writable(self) -> None:
        target = self.path.resolve()
        if not (os.access(target, os.W_OK) and os.access(target.parent, os.W_OK)):
            raise InputError(f"{self.path} or its folder is read-only. Leave out --write to get only the diff.")

    def save(self, revised: Self) -> None:
        """Replace the file in one step, unless it has changed since it was read. A link to it stays a link."""
        target = self.path.resolve()
        with atomic(target) as partial:
            partial.write_bytes(revised.content)
            if not target.is_file() or target.read_bytes() != self.content:
                raise InputError(f"{self.path} has changed since it was read, so it isn't written. Run this again.")
            shutil.copymode(target, partial)


def as_task(file: SourceFile, tests: str, cpu_seconds: float) -> Task:
    """Make the task whose draft is the file. Its examples are a pytest file, or one test of it, as FILE::NAME."""
    test_path, separator, test_name = tests.partition("::")
    test_file = SourceFile.read(Path(test_path).expanduser())
    if test_file.path.samefile(file.path):
        raise InputError(f"An edit of {file.path} could change its own tests. Move those to another file.")
    if error := syntax_error(test_file.text):
        raise InputError(f"{test_path} doesn't compile: {error}. Correct that file.")
    files, path, test_path_in_project = _project_around(file.path, test_file.path)
    # The project is read for imports alone, and those of a file that doesn't compile are found by their look.
    imports = file.text if is_valid(file.text) else "\n".join(filter(is_valid, _IMPORT.findall(file.text)))
    # Whatever their names and folders are, one is the code and the other the tests.
    own = files.by_path[path] = File(path, imports)
    judge = files.by_path[test_path_in_project] = File(test_path_in_project, test_file.text, True, True)
    if own not in files.needed_by(judge, *files.conftests(judge)).values():
        raise InputError(f"{test_path} doesn't import {file.path}. It should, as in `import {files.name(own)}`.")
    modules, test_modules = files.modules(own, (judge,))
    project = Project(str(path), 0, 0, ((files.name(own), str(path), ""), *modules[1:]), test_modules)
    examples = (f"{test_path_in_project}{separator}{test_name}",)
    task = Task(str(path), PROMPT, project=project, draft=file.text, examples=examples, cpu_seconds=cpu_seconds)
    if (kept := program(task, file.text)) != file.text:
        line = kept.count("\n") + 1
        raise InputError(f"{file.path}, line {line}, has a model's end token outside a string. Put it in quotes.")
    return task


def _project_around(*files: Path) -> tuple[ProjectFiles, PurePosixPath, PurePosixPath]:
    """Read the project that holds two files, and return their paths in it.

    It is the nearest folder above both that has a project's configuration, or else the nearest that is no package.
    """
    paths = [file.parent.resolve() / file.name for file in files]
    shared = Path(os.path.commonpath([path.parent for path in paths]))
    above = [folder for folder in (shared, *shared.parents) if not (folder / "__init__.py").exists()]
    if above[0] == Path(shared.anchor):
        raise InputError(f"{files[0]} and {files[1]} share no folder. Put them in one project.")
    marked = next((folder for folder in above if any((folder / name).is_file() for name in _ROOT_MARKS)), above[0])
    for root in dict.fromkeys([marked, above[0]]):  # a project's hidden and generated folders aren't read
        try:
            project = ProjectFiles(root, ())
        except InputError as error:
            advice = "Name a part of it, or set env.exclude.", "Move the two files to a smaller project."
            raise InputError(str(error).replace(*advice)) from None
        code, tests = (PurePosixPath(path.relative_to(root)) for path in paths)
        if code in project.by_path and tests in project.by_path:
            break
    return project, code, tests


def first_try(task: Task) -> Try:
    """Run the tests on the file as it is. Raise if no edit of it could make them pass."""
    (tried,) = try_examples([task], [task.draft or ""])
    for result in tried.results:
        if result.status is Status.GRADER_FAULT:
            raise InputError(f"The sandbox failed ({result.detail}). Try again.")
        if result.detail.endswith(("RuntimeError: no test ran", "pytest doesn't find this test")):
            raise InputError(
                f"pytest finds no test to run in {task.examples[0]}. "
                "A test's name begins with test, and one at least must not be skipped."
            )
        is_missing = result.error in ("ModuleNotFoundError", "FixtureLookupError")
        # A conftest that misses a name of the file's may be right.
        is_broken = result.detail.startswith("conftest.py:") and result.error not in ("ImportError", "AttributeError")
        if (is_missing or is_broken) and result.error_line is None:
            raise InputError(f"The tests can't run ({result.detail}). Install what they need, or correct them.")
    return tried


def verdict_on(task: Task, file: SourceFile) -> Verdict:
    """Run the tests afresh, and with no tracing, on a file exactly as it would be saved."""
    assert task.project is not None
    (name, path, _), *others = task.project.modules
    project = replace(task.project, modules=((name, path, file.text), *others))
    return verdicts([replace(task, tests=task.examples, project=project)], [""], remember=False)[0]
