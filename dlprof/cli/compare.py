"""`dlprof compare A B`: says whether two stored runs or sweeps differ beyond noise."""

import argparse
import json
import sys
from pathlib import Path

from dlprof import units
from dlprof.analysis.comparison import compare, regressions
from dlprof.analysis.conclusion import complete_run
from dlprof.cli import flags
from dlprof.errors import ConfigError
from dlprof.records.run import find_runs, read_run
from dlprof.reports import comparison, terminal
from dlprof.reports.console import show


def main(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    first, second = (
        [complete_run(read_run(each)).outline() for each in find_runs(folder)]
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
    limit = units.percent(options.fail_if_slower)
    if slower := regressions(compared, options.fail_if_slower):
        print(
            f"dlprof: B failed, or is over {limit} slower, in {units.count(len(slower), 'job')}.",
            file=sys.stderr,
        )
        return 1
    rates = [
        each for pair in compared["pairs"] for each in pair["figures"] if each["unit"] == "rate"
    ]
    if not rates:
        raise ConfigError(
            "There is no rate that both have, so --fail-if-slower has nothing to check."
        )
    if any(each["ratio_ci95"][0] < 1 - options.fail_if_slower for each in rates):
        print(f"dlprof: a slowdown of {limit} was neither shown nor ruled out.", file=sys.stderr)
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
        type=flags.share,
        metavar="5%",
        help="exit with 1 if B's throughput is lower by more than this, and beyond noise",
    )
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print JSON")
    formats.add_argument("--markdown", action="store_true", help="print Markdown")
    return parser
