"""What differs between two runs' configs and environments."""

from dlprof.config.options import Config, flattened
from dlprof.records import schema

# These differ from run to run, or repeat another key.
INCIDENTAL = ("shm_free_bytes", "seed", "git.dirty")


def differences(before: Config, after: Config) -> list[schema.Difference]:
    old, new = flattened(before), flattened(after)
    return [
        {"key": key, "a": old.get(key), "b": new.get(key)}
        for key in old | new
        if old.get(key) != new.get(key) and {} not in (old.get(key), new.get(key))
    ]


def environment_differences(
    before: schema.Environment, after: schema.Environment
) -> list[schema.Difference]:
    return [
        each for each in differences(dict(before), dict(after)) if each["key"] not in INCIDENTAL
    ]
