"""Keeps a watched script's environment variables, so that it can be started again with them.

Records are shared, so they hold only a name. The variables are in a private file in the cache
folder, and credentials are not stored even there.
"""

import hashlib
import json
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dlprof.records.secrets import Secrets, is_secret_name
from dlprof.records.writer import atomic_path
from dlprof.storage.folders import cache_folder
from dlprof.system.code_owners import SITE

KEPT_S = 90 * 86400
NAME = re.compile(r"[0-9a-f]{16}")
# These belong to one job, rank or login, and would be wrong in another.
TRANSIENT = re.compile(
    r"(DLPROF|SLURM|SRUN|PBS|LSB|OMPI|PMIX?|MASTER|ROLE|GROUP|SSH|XDG_SESSION|TMUX|DBUS)_.*"
    r"|TORCHELASTIC_(?!RUN_ID).*|(LOCAL_|NODE_)?(RANK|WORLD_SIZE)|\w+_VISIBLE_DEVICES"
    r"|TMPDIR|(OLD)?PWD|SHLVL|_|COLUMNS|LINES|DISPLAY|TMUX"
)
# Variables often have a suffix after the telling word, as in DB_PASSWORD_PROD.
SECRET_WORD = re.compile(r"(^|_)((SECRET|PASSW(OR)?D|TOKEN|CREDENTIALS?|API_?KEY)_|WEBHOOK)", re.I)


class StoredEnvironment(NamedTuple):
    own: dict[str, str]  # that the command set, as in a wrapper script
    inherited: dict[str, str]  # from the shell in which it was watched
    withheld: list[str]  # the names of credentials

    def variables(self) -> dict[str, str]:
        """Return what to add to this environment. The present shell overrules the earlier one."""
        return {k: v for k, v in self.inherited.items() if k not in os.environ} | self.own

    @property
    def missing(self) -> list[str]:
        return [name for name in self.withheld if name not in os.environ]


def store(variables: Mapping[str, str]) -> str | None:
    """Store the variables of a command that this process watches. Return their name, or None."""
    stored = StoredEnvironment({}, {}, [])
    paths = [
        each for each in variables.get("PYTHONPATH", "").split(os.pathsep) if each != str(SITE)
    ]
    for name, value in sorted({**variables, "PYTHONPATH": os.pathsep.join(paths)}.items()):
        if TRANSIENT.fullmatch(name) or (name == "PYTHONPATH" and not value):
            continue
        is_named_so = is_secret_name(name) or SECRET_WORD.search(name)
        if is_named_so or Secrets().out_of_text(f"{name}={value}") != f"{name}={value}":
            stored.withheld.append(name)
        else:
            (stored.inherited if os.environ.get(name) == value else stored.own)[name] = value
    text = json.dumps(stored)
    name = hashlib.sha256(text.encode()).hexdigest()[:16]
    with suppress(OSError):
        _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic_path(_folder() / name) as draft:
            draft.write_text(text)
            draft.chmod(0o600)
        for old in _folder().iterdir():
            if NAME.fullmatch(old.name) and old.stat().st_mtime < time.time() - KEPT_S:
                old.unlink()
        return name
    return None


def load(name: str | None) -> StoredEnvironment | None:
    """Return the stored variables, or None if this account has none of that name."""
    if name and NAME.fullmatch(name):
        with suppress(OSError, ValueError, TypeError):
            return StoredEnvironment(*json.loads((_folder() / name).read_bytes()))
    return None


def describe_gaps(name: str | None) -> str | None:
    """Return what the user has to set by hand, before the script starts again with `name`."""
    if name is None:
        return None
    if (stored := load(name)) is None:
        return "The watched command's environment is not stored here, so the script gets this one."
    if stored.missing:
        return (
            f"Credentials are not stored. If the script needs {', '.join(stored.missing)}, set it."
        )
    return None


def _folder() -> Path:
    return cache_folder() / "environments"
