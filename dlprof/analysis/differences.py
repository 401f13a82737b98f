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


def config_differences(before: Config, after: Config) -> list[schema.Difference]:
    """A run that was stored without one of these keys is not listed as having another value."""
    defaults: Config = {"writable": [], "in_place": False}
    return differences(defaults | before, defaults | after)


def environment_differences(
    before: schema.Environment, after: schema.Environment
) -> list[schema.Difference]:
    """A file that differs is under `code.`, and then stands for the checksum of git's edits."""
    old, new = _with_all_code(before, after), _with_all_code(after, before)
    found = [each for each in differences(old, new) if each["key"] not in INCIDENTAL]
    names_files = any(each["key"].startswith("code.") for each in found)
    return [each for each in found if not (names_files and each["key"] == "git.edits")]


def _with_all_code(own: schema.Environment, other: schema.Environment) -> Config:
    """Earlier releases recorded no `sources`."""
    sources = own.get("sources", {}) if "sources" in other else {}
    return {**own, "sources": {}, "code": sources | own.get("code", {})}
