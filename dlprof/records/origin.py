"""How a run came about, which decides what its figures mean and what advice fits it."""

from dataclasses import dataclass, replace

from dlprof.records import schema


@dataclass(frozen=True)
class Origin:
    # The user's own loop took the batches, so its loaders share their processes and their time.
    is_real_training: bool
    # How the user spells a key of `measure`. None where there is none to set.
    measure_prefix: str | None
    can_rerun: bool
    has_timeline: bool = True
    made_by: str = ""  # what to call again, where it cannot be rerun


CONFIG = Origin(is_real_training=False, measure_prefix="measure.", can_rerun=True)
WATCH = Origin(is_real_training=True, measure_prefix=None, can_rerun=True)
PROFILE = replace(CONFIG, measure_prefix="", can_rerun=False, made_by="dlprof.profile()")
PROOF = replace(WATCH, can_rerun=False, has_timeline=False, made_by="dlprof prove")
FIX = replace(PROOF, made_by="dlprof fix")
ATTACH = replace(PROOF, made_by="dlprof attach")


def origin_of(header: schema.Header) -> Origin:
    if "fixed" in header:
        return FIX
    if "proved" in header:
        return PROOF
    if "attached" in header:
        return ATTACH
    if "watched" in header:
        return WATCH
    return CONFIG if "dataset" in header["config"] else PROFILE
