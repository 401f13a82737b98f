"""What a module in `sections/` declares: its subject, its place, and a function that gives its
blocks. A section that gives none is left out."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Final, Literal

from dlprof.analysis.views import View
from dlprof.records.run import Run
from dlprof.reports.blocks import Block

# The page has every section. The terminal picks, by what was run: `minor` is a watched script's
# further loader, and `full` is any run that is none of the others.
Layout = Literal["full", "minor", "ladder", "tuning", "sample", "fix", "sweep"]
SINGLE_RUNS: Final = ("full", "minor", "ladder", "tuning", "sample")
EVERYWHERE: Final = (*SINGLE_RUNS, "sweep")
# A run's sections with a lower order come before those of its loaders.
LOADERS = 100


@dataclass(frozen=True)
class Section:
    title: str
    order: int


@dataclass(frozen=True)
class LoaderSection(Section):
    blocks: Callable[[View], Iterable[Block]]
    terminal: tuple[Layout, ...] = ("full",)
    is_wide: bool = False
    is_conclusion: bool = False  # which a page has at its top


@dataclass(frozen=True)
class RunSection(Section):
    blocks: Callable[[Run], Iterable[Block]]
    terminal: tuple[Layout, ...] = SINGLE_RUNS
    is_wide: bool = False
    is_conclusion: bool = False
    jobs: Literal["best", "each", "none"] = "best"  # of a sweep


@dataclass(frozen=True)
class SweepSection(Section):
    blocks: Callable[[list[Run]], Iterable[Block]]
    terminal: tuple[Layout, ...] = ("sweep",)
    is_wide: bool = False
    is_conclusion: bool = False
