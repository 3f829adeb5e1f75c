"""What the languages besides Python share."""

import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from anchordlm import InputError
from anchordlm.rewards.sandbox.isolation import existing

_NOISE = r"//[^\n]*|/\*.*?(?:\*/|\Z)|\"(?:\\.|[^\"\\\n])*+\"?|`[^`]*`|'(?:\\.|[^'\\\n])%s'"


class Toolchain(NamedTuple):
    programs: dict[str, str]  # by name, the real path
    folders: tuple[str, ...]  # what its processes may read
    notes: str = ""  # anything else that was found out about it


def find(name: str, language: str) -> Path:
    if not (path := shutil.which(name)):
        raise InputError(
            f"{language} tasks need `{name}`, which isn't on the PATH. Install it, or choose another language."
        )
    return Path(path)


def ask(*command: str | Path, environment: dict[str, str] | None = None) -> str:
    """What a tool says of itself. No answer's code is ever run this way."""
    result = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    if result.returncode:
        raise InputError(f"`{Path(command[0]).name} {command[1]}` failed: {result.stderr.strip()[-300:]}")
    return result.stdout.strip() or result.stderr.strip()


def c_folders(compiler: Path) -> list[str]:
    """A C compiler's own folders, but not the whole prefix, which may be a user's ~/.local."""
    prefixes = (compiler.resolve().parents[1], Path("/usr"), Path("/usr/local"))
    parts = [str(prefix / part) for prefix in prefixes for part in ("bin", "include", "lib", "lib64", "libexec")]
    return existing([*parts, *map(str, prefixes[0].glob("*-linux-gnu")), "/etc/alternatives"])


def search_path(programs: Iterable[str]) -> tuple[str, str]:
    return "PATH", ":".join([*(str(Path(program).parent) for program in programs), "/usr/bin"])


def bare(code: str, long_quotes: bool = False) -> str:
    """With comments and strings blanked out, and all else where it was. `long_quotes` is for JavaScript's strings."""
    noise = re.compile(_NOISE % ("{0,200}" * long_quotes), re.DOTALL)
    return noise.sub(lambda match: re.sub(r"[^\n]", " ", match[0]), code)


def argument_names(parameters: str, name_first: bool = False) -> list[str]:
    while (simpler := re.sub(r"<[^<>]*>|\([^()]*\)", " ", parameters)) != parameters:
        parameters = simpler
    parts = (part.partition(":")[0] if name_first else part for part in parameters.split(",") if part.strip())
    return [re.findall(r"\w+", part)[-1] for part in parts]
