"""A copy of a commit that Python can import without installing it, for the benchmarks."""

import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def export(commit: str | None, folder: Path) -> Path:
    """With no commit, of the working tree. `folder/package` is what goes on the path."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    git = ["git", "-C", str(ROOT)]
    # `stash create` gives a commit of the working tree, and changes nothing.
    commit = commit or subprocess.check_output([*git, "stash", "create"], text=True).strip() or "HEAD"
    subprocess.run(["tar", "-x", "-C", folder], input=subprocess.check_output([*git, "archive", commit]), check=True)
    package = shutil.copytree(folder / "anchordlm", folder / "package" / "anchordlm")
    for name in ("configs", "envs", "rewards"):
        shutil.copytree(folder / name, package / name)
    return folder
