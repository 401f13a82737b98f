"""The blocks that say what a report shows, and the sections that return them.

Each output (terminal, HTML page) decides how to show a block.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Final, Literal, NamedTuple

from dlprof.analysis.views import View
from dlprof.records import Json, schema
from dlprof.records.run import Run

Tone = Literal["plain", "strong", "soft", "good", "caution", "error", "alarm", "bar"]


class Span(NamedTuple):
    text: str
    tone: Tone = "plain"


Cell = str | Span | list[Span]


def spans(cell: Cell) -> list[Span]:
    if isinstance(cell, str):
        return [Span(cell)]
    return [cell] if isinstance(cell, Span) else cell


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Sentence:
    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class Code:
    """Text that the user will copy, so it is never wrapped."""

    text: str
    caption: str


@dataclass(frozen=True)
class Lead:
    """The answer in one sentence. A page begins with it."""

    text: str
    is_good: bool = False


@dataclass(frozen=True)
class Facts:
    rows: Sequence[tuple[str, Cell]]  # a label, and what it labels


@dataclass(frozen=True)
class Table:
    headers: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    left: Sequence[int] = (0,)  # the columns of text; the others are numbers
    title: str = ""
    tones: Mapping[int, Tone] = field(default_factory=dict)  # of whole rows
    # The terminal shows only the `first` rows, and drops middle rows to show at `most` this many.
    first: int | None = None
    most: int | None = None
    is_cut: bool = False  # the terminal cuts its first column short, to keep a row on one line

    def shortened(self, first: int) -> "Table":
        return replace(self, first=min(self.first or first, first), most=None)


@dataclass(frozen=True)
class Chart:
    """A Plotly figure, for the page only. An untitled one stays with its section's other blocks."""

    figure: Json
    caption: str = ""
    title: str = ""


@dataclass(frozen=True)
class Bar:
    """A stacked bar of seconds. Colours go by position, so empty parts must be included."""

    parts: Mapping[str, float]

    @property
    def shown(self) -> list[tuple[int, str, float, float]]:
        """Return the position, name, seconds and share of each part that is large enough to see."""
        whole = sum(self.parts.values())
        listed = enumerate(self.parts.items())
        return [(n, name, s, s / whole) for n, (name, s) in listed if s >= whole / 100]


@dataclass(frozen=True)
class Pictures:
    """Images side by side, for the page only."""

    pngs: Mapping[str, bytes]  # by caption


class Figure(NamedTuple):
    value: str
    name: str
    detail: str


@dataclass(frozen=True)
class Figures:
    """The few numbers to see at a glance."""

    figures: Sequence[Figure]


class Finding(NamedTuple):
    code: str
    severity: schema.Severity
    weight: str
    message: str
    fix: str
    path: Sequence[str] = ()  # the lines that lead to it, outermost first


@dataclass(frozen=True)
class Findings:
    findings: Sequence[Finding]
    first: int = 6  # the terminal gives only the codes of the others

    def shortened(self, first: int) -> "Findings":
        return Findings([each._replace(path=()) for each in self.findings], first)


@dataclass(frozen=True)
class Failure:
    status: schema.Status
    job: str  # empty outside a sweep
    headline: str
    evidence: str


Block = (
    Heading
    | Sentence
    | Code
    | Lead
    | Facts
    | Table
    | Chart
    | Pictures
    | Bar
    | Figures
    | Findings
    | Failure
)


# The page has every section. The terminal picks by the kind of run: `minor` is for a watched
# script's loaders after the main one, and `full` is for any run that has no other layout.
Layout = Literal["full", "minor", "ladder", "tuning", "sample", "fix", "sweep"]
SINGLE_RUNS: Final = ("full", "minor", "ladder", "tuning", "sample")
EVERYWHERE: Final = (*SINGLE_RUNS, "sweep")
# A run's sections with a lower order come before those of its loaders.
LOADERS = 100


@dataclass(frozen=True)
class Section:
    """A part of a report, declared in `sections/`. It is left out if it has no blocks."""

    title: str
    order: int


@dataclass(frozen=True)
class LoaderSection(Section):
    """A section that is repeated for each measured loader."""

    blocks: Callable[[View], Iterable[Block]]
    terminal: tuple[Layout, ...] = ("full",)
    is_wide: bool = False
    is_conclusion: bool = False  # shown at the top of the page


@dataclass(frozen=True)
class RunSection(Section):
    """A section about a whole run."""

    blocks: Callable[[Run], Iterable[Block]]
    terminal: tuple[Layout, ...] = SINGLE_RUNS
    is_wide: bool = False
    is_conclusion: bool = False
    jobs: Literal["best", "each", "none"] = "best"  # which jobs of a sweep show it


@dataclass(frozen=True)
class SweepSection(Section):
    """A section about all the jobs of a sweep."""

    blocks: Callable[[list[Run]], Iterable[Block]]
    terminal: tuple[Layout, ...] = ("sweep",)
    is_wide: bool = False
    is_conclusion: bool = False
