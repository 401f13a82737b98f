"""Runs the real command, and reads what it leaves."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
from hydra import compose, initialize_config_dir
from pydantic import TypeAdapter

from dlprof.cli.app import CONF
from dlprof.cli.plan import resolved
from dlprof.config import targets
from dlprof.records import KIND_NAMES, schema
from dlprof.records.run import fill_missing

import warm

TESTS = Path(__file__).parent
STORED = TESTS / "stored"
# Keys that the first release's records lack, and that are read as null.
GAINED = {
    "window": ("idle_s", "lag_s"),
    "batch": ("idle_s",),
    "epoch": ("idle_s",),
    "result": ("device_idle_share",),
    "rank": ("device_idle_share",),
    "finding": ("location",),
    "forecast": ("location",),
    "verdict": ("least_wait_share", "basis"),
}
QUICK = ("measure.min_seconds=0.3", "measure.max_seconds=0.6")


def custom(name, **arguments):
    keys = [f"+dataset.{key}={value}" for key, value in arguments.items()]
    return ["dataset=custom", f"dataset._target_=pipelines.{name}", *keys]


@cache
def _adapter(kind):
    return TypeAdapter({name: each for each, name in KIND_NAMES.items()}[kind])


def check_types(record):
    if record["kind"] == "interim":  # earlier releases left out what only the windows tell
        record = fill_missing(dict(record))
    if record["kind"] == "summary" and "loader" in record:  # it is the headline result too
        only_its_own = schema.Summary.__annotations__.keys() - schema.Result.__annotations__.keys()
        check_types({k: v for k, v in record.items() if k not in only_its_own} | {"kind": "result"})
        record = {k: v for k, v in record.items() if k in schema.Summary.__annotations__}
    record = dict.fromkeys(GAINED.get(record["kind"], ())) | record
    _adapter(record["kind"]).validate_python(record, strict=True, extra="forbid")


def records(directory, kind=None):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    lines = (Path(directory) / "stats.jsonl").read_text().splitlines()
    found = [json.loads(line, parse_constant=refuse) for line in lines]
    for record in found:
        check_types(record)
    return [record for record in found if kind in (None, record["kind"])]


def write_records(directory, records):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "stats.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    return directory


@dataclass
class Finished:
    code: int
    stdout: str
    stderr: str
    out: Path

    def records(self, kind=None, job=""):
        return records(self.out / str(job), kind)

    def one(self, kind, job=""):
        (record,) = self.records(kind, job)
        return record


def command(out, *arguments, module="dlprof"):
    folders = [f"hydra.run.dir={out}", f"hydra.sweep.dir={out}"]
    return [sys.executable, "-m", module, *arguments, "--full", *folders]


def start(out, *arguments, launcher=(), cold=False, **variables):
    """Every process of the run carries a mark in its environment, so that strays can be found.
    Its trials are forked from a warm server, unless they must inherit more than limits."""
    module = "dlprof" if cold else "warm"
    return subprocess.Popen(
        [*launcher, *command(out, *arguments, module=module)[bool(launcher) :]],
        cwd=TESTS,
        env=os.environ | {warm.MARK: str(out)} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, out, timeout=300):
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return Finished(process.returncode, stdout, stderr, out)


def run(out, *arguments, **variables):
    return finish(start(out, *arguments, **variables), out)


def strays(out):
    sessions = warm.sessions(str(out))

    def is_of_the_run(process):
        with suppress(ProcessLookupError):
            is_marked = (process.info["environ"] or {}).get(warm.MARK) == str(out)
            return is_marked or os.getsid(process.pid) in sessions

    processes = psutil.process_iter(["environ", "status"])
    return [p for p in processes if p.info["status"] != psutil.STATUS_ZOMBIE and is_of_the_run(p)]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def has_record(directory, kind):
    path = Path(directory) / "stats.jsonl"
    return path.exists() and f'"kind":"{kind}"' in path.read_text()


def unwrapped(text):
    return " ".join(text.split())


def config(*overrides):
    with initialize_config_dir(str(CONF), version_base="1.3"):
        return resolved(compose("config", list(overrides)))


def build_dataset(*overrides, **arguments):
    return targets.factory(config(*overrides)["dataset"])(
        **{k: str(v) for k, v in arguments.items()}
    )


class Tally:
    """Counts across forked processes, in a way that the cache takes for no state."""

    def __init__(self):
        self._reading, self._writing = os.pipe()
        os.set_blocking(self._reading, False)

    def add(self):
        os.write(self._writing, b".")

    def take(self):
        self.add()
        return len(os.read(self._reading, 1 << 16)) - 1


def profile(*findings):
    """What `fix` would know of a loader in which it has found these."""
    return {"findings": findings, "epochs": 10, "device": None}
