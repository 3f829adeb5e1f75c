"""The folder that answers may write in. They can leave it in any state."""

import os
from pathlib import Path

MAX_BYTES, MAX_ENTRIES = 64 * 2**20, 1000


def is_overfull(folder: str) -> bool:
    size, count, pending = 0, 0, [folder]
    while pending:
        try:
            with os.scandir(pending.pop()) as entries:
                for entry in entries:
                    size, count = size + entry.stat(follow_symlinks=False).st_size, count + 1
                    if size > MAX_BYTES or count > MAX_ENTRIES:
                        return True
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
        except FileNotFoundError:
            continue
        except OSError:  # unreadable, or nested past the longest path: it could hide anything
            return True
    return False


def empty(folder: str) -> None:
    """Subfolders are lifted to the top before they are emptied, so depth doesn't matter."""
    root = Path(folder)
    while entries := list(root.iterdir()):
        for entry in entries:
            if entry.is_symlink() or not entry.is_dir():
                entry.unlink()
                continue
            entry.chmod(0o700)
            for inner in list(entry.iterdir()):
                if inner.is_dir() and not inner.is_symlink():
                    inner.chmod(0o700)
                inner.rename(root / os.urandom(8).hex())
            entry.rmdir()
