"""A watched process with no loader is no rank, and has no journal. It leaves a file of this."""

import json
from pathlib import Path

from typing_extensions import TypedDict

SUFFIX = ".scouted"
# A function that has given fewer batches may only have been a helper at start-up.
FEW_BATCHES = 20


class Scouted(TypedDict):
    stepping_s: float
    has_trained: bool  # a backward pass was seen, so this is no set-up
    functions: dict[str, float]  # the likeliest first, each with its share of the time


def longest_running(scratch: Path) -> Scouted | None:
    found: list[Scouted] = [json.loads(file.read_text()) for file in scratch.glob(f"*{SUFFIX}")]
    return max(found, key=lambda each: each["stepping_s"], default=None)
