"""What differs between two runs' configs and environments."""

from dlprof.config.options import Config, flattened
from dlprof.records import Record

# These differ from run to run, or repeat another key.
INCIDENTAL = ("shm_free_bytes", "seed", "git.dirty")


def differences(before: Config, after: Config) -> list[Record]:
    old, new = flattened(before), flattened(after)
    return [
        {"key": key, "a": old.get(key), "b": new.get(key)}
        for key in old | new
        if old.get(key) != new.get(key) and {} not in (old.get(key), new.get(key))
    ]


def environment_differences(before: Record, after: Record) -> list[Record]:
    return [each for each in differences(before, after) if each["key"] not in INCIDENTAL]
