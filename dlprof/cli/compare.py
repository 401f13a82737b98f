"""`dlprof compare A B`."""

import argparse
import json
import re
import sys
from pathlib import Path

from dlprof import units
from dlprof.analysis.comparison import compare, regressions
from dlprof.analysis.conclusion import completed
from dlprof.errors import ConfigError
from dlprof.records.run import find_runs, read_run
from dlprof.reports import comparison, terminal
from dlprof.reports.console import show


def main(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    first, second = (
        [completed(read_run(each)).outline() for each in find_runs(folder)]
        for folder in (options.a, options.b)
    )
    compared = compare(first, second)
    if not compared["pairs"]:
        keys = " and ".join(", ".join(runs[0].swept) or "nothing" for runs in (first, second))
        raise ConfigError(
            f"No jobs of these sweeps have the same swept values (they swept {keys}). "
            "Compare two of their job folders instead."
        )
    if options.json:
        print(json.dumps(compared, indent=2))
    elif options.markdown:
        print(comparison.as_markdown(compared))
    else:
        show(terminal.rendered(comparison.blocks(compared)))
    if options.fail_if_slower is None:
        return 0
    if slower := regressions(compared, options.fail_if_slower):
        limit = units.percent(options.fail_if_slower)
        print(
            f"dlprof: B failed, or is over {limit} slower, in {units.count(len(slower), 'job')}.",
            file=sys.stderr,
        )
        return 1
    if not any(each["unit"] == "rate" for pair in compared["pairs"] for each in pair["figures"]):
        raise ConfigError(
            "There is no rate that both have, so --fail-if-slower has nothing to check."
        )
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dlprof compare",
        description="Say whether B differs from A beyond noise. "
        "Sweeps are matched by their swept values.",
    )
    parser.add_argument("a", metavar="A", type=Path, help="the run or sweep from before")
    parser.add_argument("b", metavar="B", type=Path, help="the one from after")
    parser.add_argument(
        "--fail-if-slower",
        type=_share,
        metavar="5%",
        help="exit with 1 if B's throughput is lower by more than this, and beyond noise",
    )
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print JSON")
    formats.add_argument("--markdown", action="store_true", help="print Markdown")
    return parser


def _share(text: str) -> float:
    match = re.fullmatch(r"(\d*\.?\d+) ?(%?)", text)
    share = float(match[1]) / (100 if match[2] else 1) if match else 1.0
    if share >= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share such as 5% or 0.05")
    return share
