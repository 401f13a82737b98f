"""Renders the result of `dlprof compare` as blocks or Markdown."""

from collections.abc import Callable, Iterable, Iterator

from dlprof import units
from dlprof.analysis.comparison import DISTURBANCES, NOISE, SIDES, Comparison, Figure, Pair
from dlprof.reports import words
from dlprof.reports.blocks import Block, Cell, Facts, Sentence, Span, Table, Tone

HEADERS = ("", "A", "B", "B / A", "95% interval", "")
FORMATS: dict[str, Callable[[float], str]] = {
    "rate": units.number,
    "start": units.seconds,
    "time": units.seconds,
    "bytes": units.size,
}
TONES: dict[str, Tone] = {
    "faster": "good",
    "smaller": "good",
    "slower": "error",
    "larger": "error",
    NOISE: "soft",
    "level": "soft",
    "undecided": "caution",
}
NO_REPEATS = (
    "A side has no repeats, so run-to-run noise was assumed: 5% in throughput, on top of each "
    "run's own, and 10% more where the CPU sets the pace."
)
ADD_REPEATS = "Measure both with measure.repeats=3."
PROVE = (
    'To settle it, dlprof prove "COMMAND A" "COMMAND B" runs two training commands in turns, and '
    "also checks that their batches are the same."
)


def blocks(comparison: Comparison) -> Iterator[Block]:
    for pair in comparison["pairs"]:
        if pair["figures"]:
            yield table(pair["figures"], _title(pair))
        else:
            yield Sentence(_title(pair), "strong")
    if remarks := list(_remarks(comparison)):
        yield Facts(remarks)


def table(figures: list[Figure], title: str = "") -> Table:
    rows: list[list[Cell]] = [
        [*row[:-1], Span(row[-1], TONES[row[-1]])] for row in map(_row, figures)
    ]
    return Table(HEADERS, rows, left=(0, 5), title=title)


def as_markdown(comparison: Comparison) -> str:
    lines = []
    for pair in comparison["pairs"]:
        lines += [f"**{words.markdown(_title(pair))}**", "", *markdown_table(pair["figures"])]
    return "\n".join(lines + markdown_list(_remarks(comparison)))


def markdown_table(figures: list[Figure]) -> list[str]:
    head, *rows = (" | ".join(map(words.markdown, row)) for row in (HEADERS, *map(_row, figures)))
    body = [f"| {row} |" for row in rows]
    return [f"| {head} |", "|---|--:|--:|--:|--:|---|", *body, ""] if body else []


def markdown_list(facts: Iterable[tuple[str, str]]) -> list[str]:
    return [f"- {label}: {words.markdown(line)}" for label, line in facts]


def _title(pair: Pair) -> str:
    name = f"{words.settings(pair['swept'])}: " if pair["swept"] else ""
    rate = next((each for each in pair["figures"] if each["name"] == "throughput"), None)
    if rate is None:
        return f"{name}A is {pair['status']['a']}, and B is {pair['status']['b']}."
    if rate["undecided"]:
        bounds = units.span(rate["ratio_ci95"], units.ratio)
        return f"{name}These runs cannot tell: B has {bounds} times A's speed."
    if rate["verdict"] == NOISE:
        return f"{name}B is within noise of A, which rules out a change of 5%."
    return (
        f"{name}B is {units.times(max(rate['ratio'], 1 / rate['ratio']))} {rate['verdict']} than A."
    )


def _row(figure: Figure) -> list[str]:
    show = FORMATS[figure["unit"]]
    name = figure["name"].replace("throughput", "samples/s")
    return [
        name,
        show(figure["a"]),
        show(figure["b"]),
        units.ratio(figure["ratio"]),
        units.span(figure["ratio_ci95"], units.ratio),
        "undecided" if figure["undecided"] else figure["verdict"],
    ]


def _remarks(comparison: Comparison) -> Iterator[tuple[str, str]]:
    pairs = comparison["pairs"]
    for line in dict.fromkeys(words.difference(each) for pair in pairs for each in pair["config"]):
        yield "Config", line
    for each in comparison["environment"]:
        is_code = each["key"].startswith(("code.", "git."))
        yield "Code" if is_code else "Environment", words.difference(each)
    for side in SIDES:
        only = [name for pair in pairs if pair["figures"] for name in pair["only"][side]]
        only += [
            words.settings(each["swept"])
            for each in comparison["unmatched"]
            if each["side"] == side
        ]
        if only:
            yield f"Only in {side.upper()}", ", ".join(dict.fromkeys(only))
    is_watched = any(pair["watched"] for pair in pairs)
    if any(not figure["repeats"] for pair in pairs for figure in pair["figures"]):
        yield "Note", NO_REPEATS if is_watched else f"{NO_REPEATS} {ADD_REPEATS}"
    rates = (
        figure for pair in pairs for figure in pair["figures"] if figure["name"] == "throughput"
    )
    if is_watched or any(rate["undecided"] for rate in rates):
        yield "Note", PROVE
    if any(pair["figures"] and not pair["steady"] for pair in pairs):
        yield "Note", "A rate is not steady, so the comparison is rough."
    for code, disturbance in DISTURBANCES.items():
        if any(pair[code] for pair in pairs):
            yield "Note", f"{disturbance}, which can pass for a change."
    endings = ((side, pair["status"][side]) for pair in pairs if pair["figures"] for side in SIDES)
    for side, status in dict.fromkeys(each for each in endings if each[1] != "ok"):
        yield "Note", f"{side.upper()} {words.state(status)}, so its figures are those so far."
