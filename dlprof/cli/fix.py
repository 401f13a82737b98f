"""`dlprof fix train.py`: tries fixes on a script's loaders, and saves those that help."""

import argparse
import os
import re
import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from dlprof import units
from dlprof.analysis.conclusion import complete_run
from dlprof.analysis.loss import time_lost
from dlprof.analysis.views import views
from dlprof.cli import flags, protection
from dlprof.cli.results import publish
from dlprof.cli.trying import command_session, exit_status, say
from dlprof.config import recipe
from dlprof.config.script import is_from_script
from dlprof.errors import ConfigError
from dlprof.fixes import plan
from dlprof.records import STATS_FILE, schema, select
from dlprof.records.run import CONFIG, WATCH, Run, read_run
from dlprof.records.writer import atomic_path, rescue_folder
from dlprof.reports import render
from dlprof.storage import environments
from dlprof.supervisor.processes.launch import python_module
from dlprof.workloads.fix import FixWorkload
from dlprof.workloads.fix.remedy import UsageCommands
from dlprof.workloads.paired import Side
from dlprof.workloads.prove.sameness import LEVELS

USAGE = """dlprof fix [OPTIONS] train.py ARGS...
       dlprof fix [OPTIONS] -m MODULE ARGS...
       dlprof fix [OPTIONS] -- COMMAND...      (torchrun, accelerate, a console script)
       dlprof fix [OPTIONS] RUN_DIR            (of dlprof watch, or of dataset=...)"""
VALUED_OPTIONS = (
    "--out",
    "--budget",
    "--allow",
    "--on-device",
    "--epochs",
    "--step-time",
    "--writable",
)
Usage = Callable[[Path], UsageCommands]  # for the plan at that path
EPOCHS = re.compile(r"(?:^|--|[. +])(?:(?:num|max|n|total|train|training)[-_]?)*epochs[= ](\d+)\b")
WARNING = (
    "The script trains while fixes are tried, with experiment trackers switched off, and is then "
    "cut short (budget: {})."
)


def main(arguments: list[str]) -> int:
    options, command = flags.split_command(_parser(), arguments, VALUED_OPTIONS)
    directory, here = flags.results_folder(options.out), os.getcwd()
    options.protection = protection.from_flags(options)  # before any chdir
    if command[0] == sys.executable and Path(command[1], STATS_FILE).is_file():
        if command[2:]:
            raise ConfigError(f"Options come before the run's folder: {shlex.join(command[2:])}")
        command, usage = _from_run(Path(command[1]))
    elif command[0] == sys.executable and _is_a_bare_folder(Path(command[1])):
        raise ConfigError(f"{command[1]} has no {STATS_FILE}. Give one run's folder, or a script.")
    else:
        usage = partial(_usage, command, here)
    run = _fix(options, command, usage, directory)
    with suppress(OSError):  # the paths that are printed are for the user's shell
        os.chdir(here)
    render.render(run.directory, [run], is_json=options.json)
    return exit_status(run)


def _fix(options: argparse.Namespace, command: list[str], usage: Usage, directory: Path) -> Run:
    mentioned = map(int, EPOCHS.findall(" ".join(command)))
    epochs = options.epochs or max(mentioned, default=0) or FixWorkload.epochs
    fixing = FixWorkload(options.allow, options.on_device, epochs, options.step_time)
    config = {"workload": vars(fixing) | {"budget_s": options.budget}}
    lines: dict[Side, str] = {"A": shlex.join(command)}
    say(WARNING.format(units.duration(options.budget)))
    with command_session(options, directory, lines, config, {"fixed": command}) as session:
        supervisor = session.commands.supervisor
        file = directory / plan.FILE
        outcome, records, entries = fixing.run(session.commands, session.scratch, usage(file))
        for remedy in select(records, schema.Remedy) if entries else ():
            comment = f"Written by dlprof fix. Use: dlprof apply {plan.FILE} SCRIPT\n"
            file = _save(plan.as_text(entries, comment + remedy["message"]), file)
            remedy["next_steps"] = usage(file).with_fixes
        for record in records:
            supervisor.write(record)
        supervisor.finish(outcome)
        directory = publish(supervisor.records, session.written_in, directory)
    return Run(directory, supervisor.records)


def _save(text: str, file: Path) -> Path:
    """Write the plan, to a temporary folder if `file` has no room. Return where it is."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(file) as draft:
            draft.write_text(text, encoding="utf-8")
    except OSError:
        (file := rescue_folder() / plan.FILE).write_text(text, encoding="utf-8")
    return file


def _usage(command: list[str], here: str, file: Path) -> UsageCommands:
    """Return the commands to paste into a shell that is in the folder `here`."""
    words = command[1:] if command[0] == sys.executable else ["--", *command]
    is_here = os.getcwd() == here
    dlprof = "dlprof" if is_here else f"cd {shlex.quote(os.getcwd())} && dlprof"
    applying = shlex.join(["apply", units.relative(file) if is_here else str(file), *words])
    watching = shlex.join(["watch", "--stop-after", "60s", *words])
    return UsageCommands(
        {"Train with": f"{dlprof} {applying}"}, {"After a change": f"{dlprof} {watching}"}
    )


def _from_run(folder: Path) -> tuple[list[str], Usage]:
    """Return a stored run's command and usage lines, and change to its working directory."""
    folder = folder.absolute()
    run, here = complete_run(read_run(folder)), os.getcwd()
    config = run.header["config"]
    if run.origin not in (WATCH, CONFIG) or not (view := next(views(run), None)):
        raise ConfigError(f"{folder} measured no loader that can be run again. Give the script.")
    is_scripts = is_from_script(config["dataset"])
    recorded = run.header.get("watched") or ([] if is_scripts else config)
    if recipe.withheld_keys(recipe.editable_config({"run": recorded}, {})):
        raise ConfigError(f"{folder} does not record its credentials. Give fix the command itself.")
    wanted = config["dataset"]["directory"] if is_scripts else None
    with suppress(OSError):
        os.chdir(wanted or run.header["environment"]["directory"])
    if is_scripts:
        script = config["dataset"]
        target = ["-m", script["module"]] if script["module"] else [script["path"]]
        python = script.get("python") or sys.executable
        command = run.header.get("watched") or [python, *target, *map(str, script["args"])]
        name = script.get("environment") or view.loader["script"].get("environment")
        _restore_variables(name, has_its_wrapper="watched" in run.header)
        return command, partial(_usage, command, here)
    rerun = shlex.join(["dlprof", "rerun", units.relative(folder, here)])
    command = python_module("dlprof.trial.plain_loop", folder, str(time_lost(view).step_s or 0))
    return command, partial(_usage_in_code, rerun, here)


def _usage_in_code(rerun: str, here: str, file: Path) -> UsageCommands:
    typed = units.relative(file, here)
    with_fixes = {
        "Measure": f"{rerun} {shlex.quote(f'fixes={typed}')}",
        "Train with": f"loader = dlprof.apply(loader, {typed!r})",
    }
    return UsageCommands(with_fixes, {"After a change": rerun})


def _restore_variables(name: str | None, has_its_wrapper: bool) -> None:
    """Set a watched script's variables, but for those that its wrapper will set again."""
    if stored := environments.load(name):
        os.environ.update((stored._replace(own={}) if has_its_wrapper else stored).variables())
    if gaps := environments.describe_gaps(name):
        say(gaps)


def _is_a_bare_folder(path: Path) -> bool:
    return path.is_dir() and not (path / "__main__.py").exists()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dlprof fix",
        usage=USAGE,
        description="Try fixes on a script's loaders, in its own training loop, and keep those "
        "that are faster on the same data. What it writes meanwhile is thrown away.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--out", type=Path, metavar="DIR", help="where fixes.yaml and the report go")
    add("--budget", type=flags.duration, default=600.0, metavar="10m", help="the time to spend")
    add(
        "--allow",
        choices=LEVELS,
        default="equivalent",
        help="how much the batches may change: not at all, in their random draws (the default), "
        "or also by a stated error in images",
    )
    add(
        "--on-device",
        choices=("cuda", "xpu", "mps", "cpu"),
        help="agree that images may reach your loop already on this device",
    )
    add(
        "--epochs",
        type=flags.count,
        metavar="N",
        help="how many the training will have, which decides whether a cache pays (default: the "
        "script's own --epochs, or else 10)",
    )
    add(
        "--step-time",
        type=flags.duration,
        metavar="40ms",
        help="replace the script's training step with a pause, as on a machine without its GPU",
    )
    flags.add_json(parser)
    protection.add_flags(parser)
    return parser
