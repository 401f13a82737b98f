"""A section of a report returns blocks, which say what to show. Each output decides how."""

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
    """To be copied, so it is never wrapped."""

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
    # Where room is short: only the `first` rows, and at `most` so many, without the middle ones.
    first: int | None = None
    most: int | None = None

    def shortened(self, first: int) -> "Table":
        return replace(self, first=min(self.first or first, first), most=None)


@dataclass(frozen=True)
class Chart:
    """For outputs that can draw. One without a title belongs with its section's other blocks."""

    figure: Json
    caption: str = ""
    title: str = ""


@dataclass(frozen=True)
class Bar:
    """The parts of a whole, in seconds. Colours go by position, so empty parts are given too."""

    parts: Mapping[str, float]

    @property
    def shown(self) -> list[tuple[int, str, float, float]]:
        """The position, name, seconds and share of each part that is large enough to see."""
        whole = sum(self.parts.values())
        listed = enumerate(self.parts.items())
        return [(n, name, s, s / whole) for n, (name, s) in listed if s >= whole / 500]


@dataclass(frozen=True)
class Pictures:
    """Side by side, for outputs that can draw."""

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
    first: int = 6  # where room is short, the others are only named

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


# What a module in `sections/` declares: its subject, its place, and a function that gives its
# blocks. A section that gives none is left out.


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
