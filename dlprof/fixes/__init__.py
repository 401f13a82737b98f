"""The registry of fixes. Importing it does not import torch.

`plan.py` is the format of `fixes.yaml`, and `apply.py` gives a plan to a script's loaders.
`guards/` checks their batches, and `state/` tells whether a dataset has changed.
"""

from dataclasses import MISSING, asdict, fields
from typing import Any, get_type_hints

from dlprof.errors import ConfigError, suggest
from dlprof.fixes.base import Candidate, Fix
from dlprof.fixes.cache import Cache, SmallCopies
from dlprof.fixes.calls import CallCache, Hoist
from dlprof.fixes.handover import OneBuffer
from dlprof.fixes.images import (
    JitterTables,
    JpegRows,
    ReducedJpeg,
    SeparableBlur,
    Uint8Images,
    Uint8Resize,
)
from dlprof.fixes.overlap import Overlap
from dlprof.fixes.settings import (
    GcFreeze,
    KeepWorkers,
    ReuseMemory,
    WorkerAffinity,
    Workers,
    WorkerThreads,
)
from dlprof.fixes.shared_records import SharedRecords
from dlprof.fixes.video import CompressedFrames, FrameCache, VideoReaders
from dlprof.fixes.whole_batch import WholeBatch

# In the order in which they are tried. Those before `Workers` change how many workers are needed,
# and an inexact fix is credited only with the gain that the exact ones leave.
FIXES: dict[str, type[Fix]] = {
    kind.name: kind
    for kind in (
        WholeBatch,
        OneBuffer,
        WorkerAffinity,
        WorkerThreads,
        Hoist,
        Overlap,
        Workers,
        Cache,
        VideoReaders,
        FrameCache,
        CallCache,
        SmallCopies,
        KeepWorkers,
        GcFreeze,
        ReuseMemory,
        Uint8Images,
        JitterTables,
        JpegRows,
        SharedRecords,
        CompressedFrames,
        SeparableBlur,
        ReducedJpeg,
        Uint8Resize,
    )
}


def prerequisite(fix: Fix, workers: int, cores: int) -> Candidate | None:
    """Return what a loader with that many workers needs before `fix` can work, if anything."""
    return Workers(cores).as_candidate(before=0) if fix.needs_workers and not workers else None


def options_of(fix: Fix) -> dict[str, object]:
    return {key: value for key, value in asdict(fix).items() if value is not None}


def dump_fix(fix: Fix) -> Any:
    """Return `fix` as a plan or a config writes it: its name, or its name with its options."""
    options = options_of(fix)
    return {fix.name: options} if options else fix.name


def parse_fixes(listed: Any) -> list[Fix]:
    if not isinstance(listed, list):
        raise ConfigError(f"expected a list of fixes such as [uint8_images], and got {listed!r}.")
    fixes = list(map(_parse_fix, listed))
    if len({fix.name for fix in fixes}) < len(fixes):
        raise ConfigError("a fix is listed twice. Keep one.")
    return fixes


def _parse_fix(entry: Any) -> Fix:
    has_options = isinstance(entry, dict) and len(entry) == 1
    name, options = next(iter(entry.items())) if has_options else (entry, {})
    if not (isinstance(name, str) and isinstance(options, dict)):
        raise ConfigError(f"{entry!r} is no fix. Write a name, or name: {{option: value}}.")
    if name not in FIXES:
        raise ConfigError(f"there is no fix called {name}. {suggest(name, FIXES)}")
    kind = FIXES[name]
    known = {field.name: field for field in fields(kind)}
    for key, value in options.items():
        if key not in known:
            others = suggest(str(key), known) if known else "It takes none."
            raise ConfigError(f"{name} has no option {key}. {others}")
        rule = get_type_hints(kind, include_extras=True)[key].__metadata__[0]
        if not rule.holds(value):
            raise ConfigError(f"{name}.{key}: got {value!r}, expected {rule.expected}.")
    for key, field in known.items():
        if key not in options and field.default is MISSING:
            raise ConfigError(f"{name} needs a value for {key}.")
    return kind(**options)
