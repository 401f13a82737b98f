"""The Hydra app: checks every job, runs them one by one, and reports on them together."""

import argparse
import os
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import hydra
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from dlprof.cli import protection
from dlprof.cli.arguments import install_yaml_reader, normalise, refuse_unknown_flags
from dlprof.cli.flags import FULL
from dlprof.cli.launch import Launch
from dlprof.errors import ConfigError
from dlprof.records import schema
from dlprof.records.writer import discard_results
from dlprof.supervisor import torchrun
from dlprof.system.code_owners import PACKAGE

if TYPE_CHECKING:
    from dlprof.records.run import Run

# Inside the package in a wheel, and beside it in a checkout.
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"

OmegaConf.register_new_resolver(
    "run_id", lambda: secrets.token_hex(2), use_cache=True, replace=True
)


def _installed_decoders() -> str:
    from dlprof.video.source import installed_decoders

    return ",".join(installed_decoders())


OmegaConf.register_new_resolver("installed_decoders", _installed_decoders, replace=True)


class JobsRefused(BaseException):
    """Carries an error out of a callback, where Hydra would turn an Exception into a warning."""


class CheckJobs(Callback):
    """A Hydra callback that checks every job's config before the first job starts."""

    launch: ClassVar[Launch]

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        self._check(config, kwargs["config_name"], is_sweep=False)

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        self._check(config, kwargs["config_name"], is_sweep=True)

    def _check(self, config: DictConfig, config_name: str, is_sweep: bool) -> None:
        from dlprof.cli import plan

        try:
            jobs = plan.sweep(config, config_name) if is_sweep else plan.single(config)
            directory = Path(config.hydra.sweep.dir if is_sweep else config.hydra.run.dir)
            self.launch.unchecked = plan.approve(jobs, directory, is_sweep)
        except Exception as error:
            raise JobsRefused from error
        self.launch.directory, self.launch.swept_keys = directory.absolute(), jobs.swept_keys
        self.launch.jobs = jobs.count


def main(arguments: list[str], recorded: dict[str, schema.Provenance] | None = None) -> int:
    place = torchrun.place()
    if place is None:
        return _launch(arguments, Launch(recorded=recorded or {}))
    from dlprof.supervisor import agent, cluster

    place = torchrun.with_bindings(place)
    if place.local_rank:  # a node's first process starts fresh ones for all its ranks
        return 0
    if place.rank:
        return agent.serve(place)
    status, nodes = 1, cluster.Torchrun(place)
    try:
        status = _launch(arguments, Launch(cluster=nodes, recorded=recorded or {}))
    finally:
        nodes.close(status)
    return status


def _launch(arguments: list[str], launch: Launch) -> int:
    launch.is_full = FULL in arguments
    arguments = protection.flags_as_keys([each for each in arguments if each != FULL])
    with _hydra_arguments(arguments):
        refuse_unknown_flags(arguments, CONF)
    CheckJobs.launch = launch
    install_yaml_reader()

    def job(config: DictConfig) -> float:
        from dlprof.cli.job import run_job

        return run_job(config, launch)

    try:
        with _hydra_arguments(normalise(arguments)):
            hydra.main(str(CONF), "config", version_base="1.3")(job)()
    except (JobsRefused, HydraException, OmegaConfBaseException) as error:
        from dlprof.cli.hydra_errors import explain

        raise explain(error.__cause__ if isinstance(error, JobsRefused) else error) from None
    except (KeyboardInterrupt, OSError):  # the jobs that ended are still worth showing
        _report(launch)
        raise
    return _report(launch)


@contextmanager
def _hydra_arguments(arguments: list[str]) -> Iterator[None]:
    """Set sys.argv for Hydra, and the variable that makes it raise its errors to the caller."""
    argv, sys.argv = sys.argv, ["dlprof", *arguments]
    was_set = "HYDRA_FULL_ERROR" in os.environ
    os.environ["HYDRA_FULL_ERROR"] = "1"
    parser: Any = argparse.ArgumentParser
    parser._check_help = lambda *_: None  # from Python 3.14, it refuses Hydra 1.3's lazy help text
    try:
        yield
    finally:
        del parser._check_help  # which uncovers that of its base class
        sys.argv = argv
        if not was_set:
            del os.environ["HYDRA_FULL_ERROR"]


def _report(launch: Launch) -> int:
    if launch.directory is None:  # --cfg and the like
        return 0
    from dlprof.analysis.conclusion import complete_run
    from dlprof.records.run import read_run, run_directories
    from dlprof.reports.render import render

    folders = run_directories(launch.directory)
    runs = (
        [launch.run] if launch.run else [complete_run(read_run(each)).outline() for each in folders]
    )
    if not runs:
        return 1
    if launch.unchecked and launch.run:
        _explain_failure(launch.unchecked, launch.run)
    render(launch.directory, runs, is_full=launch.is_full)
    if all(run.summary["config_error"] for run in runs):
        raise ConfigError("nothing was measured; see the error above.")
    return 0 if all(run.summary["status"] == "ok" for run in runs) else 1


def _explain_failure(check: Callable[[], None], run: "Run") -> None:
    """Run the deferred check if no loader was built. If the config is wrong, discard the run."""
    if run.summary["status"] == "failed" and not run.select(schema.Loader):
        try:
            check()
        except ConfigError:
            discard_results(run.directory)
            raise
