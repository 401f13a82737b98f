"""What a section returns. Blocks say what there is to show, and each output decides how."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from dlprof.records import Json, schema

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
