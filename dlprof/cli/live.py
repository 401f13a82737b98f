"""`dlprof live DIR`: follows a watched run. It only reads files, so the run never notices."""

import argparse
import sys
import time
from pathlib import Path

from rich.console import Console
from rich.live import Live

from dlprof.analysis.derived import rederive
from dlprof.cli.results import current_folder, merged_run, parts_of, read_live_run
from dlprof.errors import ConfigError
from dlprof.records import STATS_FILE, schema
from dlprof.records.parts import NODES, LiveStatus, read_live_status
from dlprof.records.run import Run
from dlprof.reports import live
from dlprof.reports.console import console, show

REDRAW_S, SHARE_OF_A_CORE = 2.0, 0.1
PIPED_HEIGHT = 80


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="dlprof live",
        description="Follow a watched run from another shell, until it ends or you press Ctrl-C. "
        "Into a pipe, it prints one screen.",
    )
    parser.add_argument(
        "directory", metavar="DIR", type=Path, help="as dlprof watch has printed it"
    )
    directory, screen = (
        _final_folder(parser.parse_args(arguments).directory.expanduser()),
        console(),
    )
    if sys.stdout.isatty():
        try:
            _follow(directory, screen)
        except KeyboardInterrupt:
            return 0
    else:
        screen.height = PIPED_HEIGHT
    show(live.screen(*_read(directory), screen))
    return 0


def _final_folder(directory: Path) -> Path:
    """Return the run's final results folder, since its records may move there when it ends."""
    now = read_live_status(directory)
    results = Path(now["results"]) if now else directory
    return results.parents[1] if now and results.parent.name == NODES else results


def _read(directory: Path) -> tuple[Run, list[LiveStatus]]:
    if folders := parts_of(directory):
        run = merged_run(directory, folders)
        nows = (read_live_status(Path(each["folder"])) for each in run.select(schema.Part))
        return run, list(filter(None, nows))
    folder = current_folder(directory)
    if not (folder / STATS_FILE).is_file():
        raise ConfigError(f"{directory} has no run. Give the folder that dlprof watch has printed.")
    now = read_live_status(folder)
    return rederive(read_live_run(folder), predicts=False), [now] if now else []


def _follow(directory: Path, screen: Console) -> None:
    began = time.process_time()
    run, nows = _read(directory)
    with Live(console=screen, screen=True, auto_refresh=False) as view:
        while nows or run.summary["status"] == "unfinished":
            view.update(live.screen(run, nows, screen), refresh=True)
            time.sleep(max(REDRAW_S, (time.process_time() - began) / SHARE_OF_A_CORE))
            began = time.process_time()
            try:
                run, nows = _read(directory)
            except ConfigError:  # its records are on their way to the results' folder
                continue
