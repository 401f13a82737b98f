"""Describes an exception with the frames that matter to its owner."""

import traceback

from dlprof.errors import ConfigError, DataError, first_line
from dlprof.system.code_owners import is_plumbing
from dlprof.wire import events

MAX_CHARACTERS = 20_000


def describe(error: BaseException) -> events.Raised:
    # By name, to keep Hydra out of the workers.
    while type(error).__name__ == "InstantiationException" and error.__cause__:
        error = error.__cause__
    if isinstance(error, ConfigError | DataError):
        return {"cause": str(error), "traceback": "", "is_config": isinstance(error, ConfigError)}
    report = traceback.TracebackException.from_exception(error)
    frames = (each for each in report.stack if "/hydra/_internal/" not in each.filename)
    if telling := [each for each in frames if not is_plumbing(each.filename)]:
        report.stack[:] = telling
    if isinstance(error, SystemExit):
        cause = f"sys.exit({error.code!r}) was called"
    else:
        cause = f"{type(error).__name__}: {first_line(error)[:500]}".removesuffix(": ")
    text = "".join(report.format()).rstrip()[-MAX_CHARACTERS:]
    return {"cause": cause, "traceback": text, "is_config": False}
