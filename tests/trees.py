"""Folders of a user's files, and what they hold."""

import hashlib
import os
from pathlib import Path


def state_of(root):
    """All that a write could change, for the folder and for everything below it."""
    state = {}
    for folder, folders, files in os.walk(root):
        for path in (Path(folder, name) for name in (".", *folders, *files)):
            status = path.lstat()
            is_file = path.is_file() and not path.is_symlink()
            content = hashlib.sha256(path.read_bytes()).hexdigest() if is_file else None
            state[str(path.relative_to(root))] = content, status.st_mode, status.st_ctime_ns
    return state


def plant(root):
    for name in ("a/b/c", "a/b/d", "a/c", "b/a", "c", "linked/c", "linked.txt"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"the user's {name}\n")
    (root / "a" / "a").mkdir()
    (root / "d").symlink_to("linked")
    (root / "b" / "d").symlink_to("../linked.txt")
    return root
