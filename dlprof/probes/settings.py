"""What a worker needs to know to report."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    """It pickles, so it reaches spawned workers."""

    scratch: Path
    loader: int
    probes: bool
