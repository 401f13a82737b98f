"""The process that records a watched command, and reports on it.

It has a session of its own and ignores signals, so however the job is ended, the report is still
made; and whatever happens to it, the command runs on. `dlprof watch` talks to it in lines of JSON.
"""

import functools
import json
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from dlprof.analysis.conclusion import complete_run
from dlprof.cli import nodes, results
from dlprof.cli.app import CONF
from dlprof.cli.arguments import composed
from dlprof.cli.plan import resolved
from dlprof.cli.results import folder_while_running, publish
from dlprof.config import recipe
from dlprof.config.options import Config
from dlprof.errors import ConfigError
from dlprof.records import schema
from dlprof.records.parts import is_status_stale, read_live_status
from dlprof.records.run import Run
from dlprof.reports import render, tensorboard
from dlprof.reports.feed import LiveWriter
from dlprof.reports.next_steps import shell_path
from dlprof.supervisor.nodes.watched import WatchedNode
from dlprof.supervisor.processes.awake import Clock
from dlprof.supervisor.processes.command import StandInCommand
from dlprof.supervisor.processes.launch import Launcher
from dlprof.supervisor.processes.stand_in import catchable_signals
from dlprof.supervisor.provenance import add_code, environment
from dlprof.supervisor.run import Supervisor
from dlprof.supervisor.trial import Policy

OTHERS_PATIENCE_S = 10.0


def main() -> None:
    for number in catchable_signals():
        signal.signal(number, signal.SIG_IGN)
    answers = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # standard output is the command's
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        if request := _receive():
            _supervise(request, answers)
    except ConfigError as error:
        _answer(answers, refusal=str(error))
    except Exception as error:
        _say_failed(error)
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(0)  # a thread may still be reading


def _supervise(request: dict[str, Any], answers: int) -> None:
    os.chdir(request["working_directory"])
    config, directory = _script_config(request["command"]), Path(request["directory"])
    machine = environment(Path.cwd(), None, None)
    add_code(machine, config, Path.cwd())
    provenance = schema.Provenance(
        watched=request["command"], links=recipe.links_of(_script_defaults())
    )
    whole = Path(request["whole"])  # another folder, if this node is one of many
    if whole != directory and (job := nodes.job()):
        provenance["job"] = job
    policy = Policy(
        ranks=None, drives_loaders=False, skip=request["skip"], stop_after_s=request["stop_after_s"]
    )
    guardian = Launcher()  # starts no process here; it only removes the scratch folder
    try:
        _answer(answers, scratch=str(guardian.scratch))
        if not (started := _receive()):
            return
        command = StandInCommand(started["pid"], request["stand_in"])
        threading.Thread(target=_await_end, args=[command], daemon=True).start()
        written_in = folder_while_running(directory, request["is_in_the_way"])
        feed = LiveWriter(written_in, directory)
        supervisor = Supervisor(written_in, config, machine, feed, provenance)
        feed.as_stored = supervisor.as_stored
        feed.relay([_how_to_follow(whole, written_in), *nodes.advice(request["command"])])
        clock = Clock(started["origin"])
        node = WatchedNode(command, guardian.scratch, clock, request["fetch"])
        try:
            supervisor.finish(supervisor.follow("watch", [node], policy, clock))
        except Exception as error:  # training matters more, and what was recorded is still kept
            _say_failed(error)
        _answer(answers, was_stopped=node.was_stopped)
    finally:
        guardian.close()
    command.has_ended.wait()
    feed.copy_log_to(directory)
    directory = publish(supervisor.records, written_in, directory)
    feed.close()
    with suppress(OSError):  # the script may have removed it
        os.chdir(request["working_directory"])
    run = complete_run(Run(directory, supervisor.records))
    if whole in directory.parents:
        if not run.select(schema.Loader, rank=0) and len(results.parts_of(whole)) > 1:
            return feed.relay(
                [f"dlprof: this node's part is written. See: dlprof report {shell_path(whole)}"]
            )
        run = _merge_nodes(whole)
    render.write_run_files(run)
    with suppress(OSError):  # the terminal may be gone; the files are written first
        render.render(run.directory, [run], is_full=request["is_full"])


def _how_to_follow(whole: Path, written_in: Path) -> str:
    charts = shell_path(written_in / tensorboard.FOLDER)
    return (
        f"dlprof: to follow this run from another shell: dlprof live {shell_path(whole)}\n"
        f"        or: tensorboard --logdir {charts}"
    )


def _merge_nodes(whole: Path) -> Run:
    """Wait briefly for the other nodes to end, then merge and store all nodes' records.

    A node that is still running by then is either lost, or can be added by `dlprof report`.
    """
    deadline = time.monotonic() + OTHERS_PATIENCE_S
    while any(map(_is_running, results.parts_of(whole))) and time.monotonic() < deadline:
        time.sleep(0.2)
    run = results.merged_run(whole, results.parts_of(whole))
    with render.warn_if_unwritable():
        results.store_merged(run)
    return run


def _is_running(folder: Path) -> bool:
    now = read_live_status(folder)
    return now is not None and not is_status_stale(now)


def _say_failed(error: Exception) -> None:
    with suppress(OSError):
        print(f"dlprof: watching has failed, and the command runs on: {error!r}", file=sys.stderr)


def _receive() -> Any:
    line = sys.stdin.buffer.readline()
    return json.loads(line) if line else None


def _answer(answers: int, **values: Any) -> None:
    with suppress(OSError):  # `dlprof watch` was killed
        os.write(answers, json.dumps(values).encode() + b"\n")


def _await_end(command: StandInCommand) -> None:
    """Wait for the exit code. If none comes, `dlprof watch` and the command were both killed."""
    ending = _receive() or {"code": -9, "was_signalled": True}
    command.end(ending["code"], ending["was_signalled"])


@functools.cache
def _script_defaults() -> DictConfig:
    return composed(CONF, "dataset=script")


def _script_config(command: list[str]) -> Config:
    """Guess a config from the command line. Each `loader` record names the script that ran."""
    config = resolved(_script_defaults())
    at = next((n for n, word in enumerate(command) if word.endswith(".py")), None)
    if command[:2] == [sys.executable, "-m"]:
        config["dataset"] |= {"module": command[2], "args": command[3:]}
    elif at is not None:
        config["dataset"] |= {"path": command[at], "args": command[at + 1 :]}
    config["dataset"]["directory"] = os.getcwd()
    return config


if __name__ == "__main__":
    main()
