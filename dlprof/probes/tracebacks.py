"""Describes an exception with the frames that matter to its owner."""

import traceback
from pathlib import Path

from dlprof.errors import ConfigError, DataError, first_line
from dlprof.probes.guard import PACKAGE
from dlprof.wire import events

MAX_CHARACTERS = 20_000


def describe(error: BaseException) -> events.Raised:
    # By name, to keep Hydra out of the workers.
    while type(error).__name__ == "InstantiationException" and error.__cause__:
        error = error.__cause__
    if isinstance(error, ConfigError | DataError):
        return {"cause": str(error), "traceback": "", "is_config": isinstance(error, ConfigError)}
    report = traceback.TracebackException.from_exception(error)
    if telling := [frame for frame in report.stack if not _is_plumbing(frame.filename)]:
        report.stack[:] = telling
    if isinstance(error, SystemExit):
        cause = f"sys.exit({error.code!r}) was called"
    else:
        cause = f"{type(error).__name__}: {first_line(error)[:500]}".removesuffix(": ")
    text = "".join(report.format()).rstrip()[-MAX_CHARACTERS:]
    return {"cause": cause, "traceback": text, "is_config": False}


def _is_plumbing(file: str) -> bool:
    path = Path(file)
    is_ours = path.is_relative_to(PACKAGE) and not path.is_relative_to(PACKAGE / "datasets")
    return is_ours or "/hydra/_internal/" in file or file.endswith("/_utils/fetch.py")
