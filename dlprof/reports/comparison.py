"""A comparison, as blocks and as Markdown."""

from collections.abc import Callable, Iterator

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
}
NO_REPEATS = (
    "A side has no repeats, so run-to-run noise was assumed (5% in throughput), on top of each "
    "run's own. Measure both with measure.repeats=3."
)


def blocks(comparison: Comparison) -> Iterator[Block]:
    for pair in comparison["pairs"]:
        rows: list[list[Cell]] = [
            [*row[:-1], Span(row[-1], TONES[row[-1]])] for row in map(_row, pair["figures"])
        ]
        if rows:
            yield Table(HEADERS, rows, left=(0, 5), title=_title(pair))
        else:
            yield Sentence(_title(pair), "strong")
    if remarks := list(_remarks(comparison)):
        yield Facts(remarks)


def as_markdown(comparison: Comparison) -> str:
    lines = []
    for pair in comparison["pairs"]:
        lines += [f"**{words.markdown(_title(pair))}**", ""]
        if pair["figures"]:
            rows = [
                " | ".join(map(words.markdown, row))
                for row in (HEADERS, *map(_row, pair["figures"]))
            ]
            lines += [
                f"| {rows[0]} |",
                "|---|--:|--:|--:|--:|---|",
                *(f"| {row} |" for row in rows[1:]),
                "",
            ]
    return "\n".join(
        lines + [f"- {label}: {words.markdown(line)}" for label, line in _remarks(comparison)]
    )


def _title(pair: Pair) -> str:
    name = f"{words.settings(pair['swept'])}: " if pair["swept"] else ""
    rate = next((each for each in pair["figures"] if each["name"] == "throughput"), None)
    if rate is None:
        return f"{name}A is {pair['status']['a']}, and B is {pair['status']['b']}."
    if rate["verdict"] == NOISE:
        return f"{name}B is within noise of A."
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
        figure["verdict"],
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
    if any(not figure["repeats"] for pair in pairs for figure in pair["figures"]):
        yield "Note", NO_REPEATS
    if any(pair["figures"] and not pair["steady"] for pair in pairs):
        yield "Note", "A rate is not steady, so the comparison is rough."
    for code, disturbance in DISTURBANCES.items():
        if any(pair[code] for pair in pairs):
            yield "Note", f"{disturbance}, which can pass for a change."
    endings = ((side, pair["status"][side]) for pair in pairs if pair["figures"] for side in SIDES)
    for side, status in dict.fromkeys(each for each in endings if each[1] != "ok"):
        yield "Note", f"{side.upper()} {words.state(status)}, so its figures are those so far."
