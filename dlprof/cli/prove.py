"""`dlprof prove "COMMAND A" "COMMAND B"`: says whether B is faster, and on the same data."""

import argparse
import json
import shlex
import sys
from dataclasses import asdict
from pathlib import Path

from dlprof import units
from dlprof.cli import flags, protection
from dlprof.cli.main import FAILED
from dlprof.cli.results import publish
from dlprof.cli.trying import command_session, exit_status, say
from dlprof.config.script import require_python
from dlprof.errors import ConfigError
from dlprof.records import schema
from dlprof.records.run import Run
from dlprof.reports import proof, render
from dlprof.workloads.paired import Side
from dlprof.workloads.prove import Prove

WARNING = (
    "Each command will run several times, cut short, with experiment trackers switched off "
    "(budget: {})."
)


def main(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    lines: dict[Side, str] = {"A": _runnable(options.a), "B": _runnable(options.b)}
    options.protection = protection.from_flags(options)
    run = _prove(options, lines)
    found = next(iter(run.select(schema.Proof)), None)
    if options.json or options.markdown:
        render.write_summary_files(run.directory, [run])
        print(json.dumps(proof.as_data(run), indent=2) if options.json else proof.as_markdown(run))
        say(f"Results: {run.directory}")
    else:
        render.render(run.directory, [run])
    if run.summary["status"] != "ok":
        if options.json or options.markdown:
            say(run.summary["error"] or "dlprof: interrupted")
        return exit_status(run)
    assert found
    return _exit_status(found, options.fail_if_slower)


def _prove(options: argparse.Namespace, lines: dict[Side, str]) -> Run:
    directory = flags.results_folder(options.out)
    prove = Prove(
        options.stop_after, options.skip, options.samples, options.loader, options.fail_if_slower
    )
    config = {"workload": asdict(prove) | {"budget_s": options.budget, "fetch": options.fetch}}
    say(WARNING.format(units.duration(options.budget)))
    provenance = schema.Provenance(proved=list(lines.values()))
    with command_session(options, directory, lines, config, provenance, options.fetch) as under_way:
        supervisor = under_way.commands.supervisor
        proven = prove.run(under_way.commands)
        example = None if options.no_samples else proven.example
        if proven.proof:
            supervisor.write(proven.proof)
        if example:
            supervisor.write(proof.example_record(example))
        supervisor.finish(proven.outcome)
        directory = publish(supervisor.records, under_way.written_in, directory)
        if example:
            with render.warn_if_unwritable():
                proof.write_pictures(directory, example)
    return Run(directory, supervisor.records)


def _exit_status(found: schema.Proof, tolerance: float | None) -> int:
    if found["sameness"] == "different":
        say("dlprof: B's data differs from A's.")
        return FAILED
    if tolerance is None:
        return 0
    limit, interval = units.percent(tolerance), found["speedup_ci95"]
    if found["outcome"] == "slower" and (found["speedup"] or 1) < 1 - tolerance:
        say(f"dlprof: B is over {limit} slower.")
        return FAILED
    if not interval or interval[0] < 1 - tolerance:
        say(f"dlprof: a slowdown of {limit} was neither shown nor ruled out. Raise --budget.")
    return 0


def _runnable(line: str) -> str:
    """Check a command line, and put this Python before a bare script, as `dlprof watch` does."""
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise ConfigError(f"{line!r} is not a shell command: {str(error).lower()}.") from None
    if not words:
        raise ConfigError('A command is empty. Give two, such as "python train.py".')
    if words[0].endswith(".ipynb"):
        require_python(words[0], "dlprof prove")
    return f"{shlex.quote(sys.executable)} {line}" if words[0].endswith(".py") else line


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dlprof prove",
        description="Say whether command B trains faster than command A, and on the same data. "
        "Both run several times, and what they write is thrown away.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("a", metavar='"COMMAND A"', help='the command from before, such as "python train.py"')
    add("b", metavar='"COMMAND B"', help="the one from after")
    add("--out", type=Path, metavar="DIR", help="where the results go")
    add("--budget", type=flags.duration, default=600.0, metavar="10m", help="the time to spend")
    add(
        "--stop-after",
        type=flags.duration,
        metavar="30s",
        help="measure each run for this long (default: 2 to 30 s, by its start-up)",
    )
    add(
        "--fail-if-slower",
        type=flags.share,
        metavar="5%",
        help="exit with 1 if B's throughput is lower by more than this, and beyond noise",
    )
    add("--skip", type=flags.count, default=0, metavar="N", help="leave N batches out of each rate")
    add("--samples", type=flags.count, metavar="N", help="compare this many, however long it takes")
    add("--loader", metavar="NAME", help="the training loader, if dlprof picks another")
    add("--fetch", metavar="NAME", help="the function that returns a batch, if there is no loader")
    add("--no-samples", action="store_true", help="keep your images and values out of the results")
    protection.add_flags(parser)
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print JSON")
    formats.add_argument("--markdown", action="store_true", help="print Markdown")
    return parser
