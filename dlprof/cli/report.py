"""`dlprof report DIR`: shows a stored run or sweep again, and rebuilds its report files."""

import argparse
import signal
from multiprocessing import get_context
from pathlib import Path

from omegaconf import OmegaConf

from dlprof.analysis.derived import rederive
from dlprof.cli import flags, results
from dlprof.config.checking import check_arguments
from dlprof.config.sections import WhatIf
from dlprof.errors import ConfigError
from dlprof.records.run import Run, find_runs, read_run
from dlprof.reports.render import render, warn_if_unwritable, write_run_files
from dlprof.system.machine import allowed_cpus

# A process takes about as long to start as ten jobs take to rebuild.
MOST_PROCESSES, JOBS_A_PROCESS = 4, 20


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="dlprof report",
        description="Show a stored run or sweep again, and rebuild its report files.",
    )
    parser.add_argument("directory", metavar="DIR", type=Path, help="the folder of a run or sweep")
    parser.add_argument(
        "what_if",
        nargs="*",
        help="predict for another machine: what_if.cores=64 what_if.ranks=8 what_if.step_time=0.08",
    )
    flags.add_full(parser)
    flags.add_json(parser)
    options = parser.parse_intermixed_args(arguments)
    what_if, directory = _what_if(options.what_if), options.directory.expanduser()
    if parts := results.parts_of(directory):
        run = rederive(results.merged_run(directory, parts), what_if)
        with warn_if_unwritable():
            results.store_merged(run)
        write_run_files(run)
        render(directory, [run], what_if, options.full, options.json)
        return 0
    folders = find_runs(directory := results.current_folder(directory))
    directory = directory if directory.is_dir() else directory.parent
    if folders == [directory]:
        runs = [_rebuilt(directory, what_if, predicts=True)]
    else:
        runs = _outlines(folders)
    render(directory, runs, what_if, options.full, options.json)
    return 0


def _outlines(folders: list[Path]) -> list[Run]:
    processes = min(MOST_PROCESSES, len(allowed_cpus()), len(folders) // JOBS_A_PROCESS)
    if processes < 2:
        return list(map(_outline, folders))
    with get_context("spawn").Pool(
        processes, signal.signal, (signal.SIGINT, signal.SIG_IGN)
    ) as pool:
        return pool.map(_outline, folders, chunksize=4)


def _outline(folder: Path) -> Run:
    return _rebuilt(folder, None, predicts=False).outline()


def _rebuilt(folder: Path, what_if: WhatIf | None, predicts: bool) -> Run:
    run = rederive(read_run(folder), what_if, predicts)
    write_run_files(run)
    return run


def _what_if(words: list[str]) -> WhatIf | None:
    for word in words:
        if not word.startswith("what_if.") or "=" not in word:
            raise ConfigError(
                f"{word!r} is not what_if.KEY=VALUE. To measure with other settings, use dlprof "
                "rerun."
            )
    values = dict(OmegaConf.from_dotlist(words).get("what_if", {}))
    check_arguments("what_if", WhatIf, values)
    return WhatIf(**values) if words else None
