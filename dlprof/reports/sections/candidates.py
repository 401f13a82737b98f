"""The settings that the tuner tried."""

from collections.abc import Iterator

from dlprof import units
from dlprof.records import schema
from dlprof.records.run import Run
from dlprof.reports import words
from dlprof.reports.blocks import (
    Block,
    Facts,
    Table,
)
from dlprof.reports.section import RunSection


def candidates(run: Run) -> Iterator[Block]:
    tried = run.select(schema.Candidate)
    if tried:
        yield Table(["Tried", "samples/s", "epoch", "expected", "memory"], list(map(_row, tried)))
    if ruled_out := [each for each in tried if each["ruled_out"]]:
        yield Facts([("Ruled out", f"{_name(each)}: {each['ruled_out']}") for each in ruled_out])


def _row(candidate: schema.Candidate) -> list[str]:
    return [
        _name(candidate),
        "ruled out" if candidate["ruled_out"] else words.rate(candidate, candidate["steady"]),
        units.seconds(candidate["epoch_s"]),
        units.seconds(candidate["expected_epoch_s"]),
        units.size(candidate["peak_memory_bytes"]),
    ]


def _name(candidate: schema.Candidate) -> str:
    if candidate["label"] != "candidate":
        return candidate["label"]
    return " ".join(each.removeprefix("loader.") for each in candidate["overrides"])


SECTION = RunSection("Settings tried", 170, candidates, jobs="each")
