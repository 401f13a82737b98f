"""`dlprof report DIR`."""

import argparse
from pathlib import Path

from dlprof.analysis.conclusion import completed
from dlprof.analysis.diagnosis import rediagnosed
from dlprof.records.run import read_runs
from dlprof.reports.render import render


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="dlprof report",
        description="Show a stored run or sweep again, and rebuild its report files.",
    )
    parser.add_argument("directory", metavar="DIR", type=Path, help="the folder of a run or sweep")
    directory = parser.parse_args(arguments).directory.expanduser()
    runs = [rediagnosed(completed(run)) for run in read_runs(directory)]
    render(directory if directory.is_dir() else directory.parent, runs, rebuild=True)
    return 0
