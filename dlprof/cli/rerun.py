"""`dlprof rerun DIR [OVERRIDES...]`."""

import argparse
import os
import sys
from pathlib import Path

from dlprof.cli import app
from dlprof.cli.arguments import quoted
from dlprof.errors import ConfigError
from dlprof.records.run import Run, read_runs


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="dlprof rerun",
        description="Measure a stored run again, with changes. A watched script's loader is "
        "borrowed from it, and its recorded steps are replayed.",
    )
    parser.add_argument("directory", metavar="DIR", type=Path, help="the folder of one run")
    parser.add_argument("overrides", nargs=argparse.REMAINDER, help="KEY=VALUE changes, and -m")
    is_sweep = arguments[:1] in (["-m"], ["--multirun"])
    options = parser.parse_args(arguments[is_sweep:])
    run, *others = read_runs(options.directory)
    if others:
        raise ConfigError(
            f"{options.directory} is a sweep. Name one of its jobs, such as {run.directory}."
        )
    changed = {override.partition("=")[0].lstrip("+~"): override for override in options.overrides}
    recorded = (
        _watched_overrides(run, changed) if "watched" in run.header else run.header.get("overrides")
    )
    if recorded is None:
        raise ConfigError(
            f"{options.directory} came from dlprof.profile(); call that again instead."
        )
    kept = [
        each
        for each in recorded
        if not {key := each.partition("=")[0].lstrip("+~"), key.partition(".")[0]} & changed.keys()
    ]
    return app.main([*["-m"] * is_sweep, *kept, *options.overrides])


def _watched_overrides(run: Run, changed: dict[str, str]) -> list[str]:
    name = changed.get("dataset.loader", "").partition("=")[2] or run.summary.get("loader")
    loader = next(iter(run.select("loader", loader=name) or run.select("loader")), None)
    if loader is None or loader["dataset_type"] is None:
        raise ConfigError(f"{run.directory} saw no DataLoader, so there is none to borrow.")
    script, directory = loader["script"], run.header["environment"]["directory"]
    source = ("module", script["module"]) if script["module"] else ("path", script["path"] or "")
    words = ",".join(quoted("", word)[1:] for word in script["args"])
    overrides = [
        "dataset=script",
        quoted(f"dataset.{source[0]}", source[1]),
        f"dataset.args=[{words}]",
    ]
    overrides.append(quoted("dataset.loader", loader["loader"]))
    overrides += [quoted("dataset.directory", directory)] * os.path.isdir(directory)
    steps = next((each["steps_s"] for each in run.select("steps", loader=name)), None)
    if steps and changed.get("workload", "workload=data") == "workload=data":
        changed.pop("workload", None)
        overrides.append(f"workload.step_time=[{','.join(f'{step:.6f}' for step in steps)}]")
        if "loader.batch_size" in changed and "workload.step_time" not in changed:
            print("The replayed steps are those of the script's own batch size.", file=sys.stderr)
    return overrides
