"""The flags that say what a trial run may write, and the prompt when no sandbox is available."""

import argparse
import functools
import os
import sys

from dlprof import sandbox
from dlprof.cli.arguments import quoted
from dlprof.config.options import Config
from dlprof.errors import ConfigError
from dlprof.reports import progress
from dlprof.sandbox import Protection, kernel, overlay

NOT_COVERED = "Not covered: uploads, databases on a network, and tasks that srun starts elsewhere."
IN_PLACE = "The script runs in place: whatever it writes, replaces or removes is real."
NO_OVERLAY = (
    "The script cannot change your files, and its writes are refused: dlprof cannot give them a "
    "private copy, since {}. Install gcc, or run: pip install ziglang."
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--writable",
        action="append",
        default=[],
        metavar="PATH",
        help="a folder or file that the script may really change; give it once for each",
    )
    parser.add_argument(
        "--in-place",
        action="store_true",
        help="protect nothing: whatever the script writes, replaces or removes is real",
    )


def flags_as_keys(arguments: list[str]) -> list[str]:
    """Turn `--writable` and `--in-place`, which dlprof's messages suggest, into Hydra overrides."""
    parser = argparse.ArgumentParser(prog="dlprof", add_help=False, allow_abbrev=False)
    add_flags(parser)
    given, others = parser.parse_known_args(arguments)
    paths = ",".join(quoted("", each).removeprefix("=") for each in given.writable)
    return others + [f"writable=[{paths}]"] * bool(paths) + ["in_place=true"] * given.in_place


def from_flags(options: argparse.Namespace) -> Protection:
    return resolve_paths(Protection(tuple(options.writable), options.in_place))


def resolve_paths(wanted: Protection) -> Protection:
    """Return `wanted` with absolute paths. Refuse a path that does not exist."""
    writable = tuple(os.path.abspath(os.path.expanduser(each)) for each in wanted.writable)
    if missing := next((each for each in writable if not os.path.exists(each)), None):
        raise ConfigError(f"--writable: {missing} does not exist. Create it, or give its folder.")
    return Protection(writable, wanted.in_place)


def agree_on(wanted: Protection) -> Protection:
    """Tell the user what will happen to the script's writes, or ask if nothing can protect them."""
    agreed = Protection(wanted.writable, wanted.in_place or _accepts_no_protection())
    progress.MessageDisplay().relay([_describe(agreed)])
    return agreed


_agree_once = functools.cache(agree_on)  # for all the jobs of a sweep


def agreed_for(config: Config) -> Protection:
    return _agree_once(resolve_paths(Protection.of(config)))


def _accepts_no_protection() -> bool:
    reason = kernel.why_unavailable()
    if reason and sys.stdin and sys.stdin.isatty() and sys.stderr.isatty():
        question = (
            f"This system cannot protect your files from a trial run: {reason}. The script would "
            "really write, replace and remove files, such as its checkpoints. Run it anyway? [y/N] "
        )
        print(question, end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() in ("y", "yes"):
            return True
        raise ConfigError("nothing was started.")
    sandbox.require_available()
    return False


def _describe(protection: Protection) -> str:
    if protection.in_place:
        return IN_PLACE
    try:
        overlay.build_library()
    except overlay.BuildError as error:
        return f"{NO_OVERLAY.format(error)} {NOT_COVERED}"
    but = f", except in {', '.join(protection.writable)}" if protection.writable else ""
    return f"What the script writes goes to a private copy and is thrown away{but}. {NOT_COVERED}"
