"""Runs one Hydra job: its workload under a supervisor, and then its report files."""

import math
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from dlprof.cli.launch import Launch
from dlprof.cli.plan import resolved
from dlprof.cli.script import with_scripts_settings
from dlprof.config import recipe, targets
from dlprof.config.options import Config
from dlprof.datasets.preparation import prepare_data
from dlprof.errors import ConfigError
from dlprof.records import schema
from dlprof.records.progress import Display
from dlprof.records.run import Run
from dlprof.records.secrets import Secrets
from dlprof.reports import progress, render, sweep
from dlprof.storage.remote import RemotePath
from dlprof.supervisor.cluster import Cluster
from dlprof.supervisor.processes import interrupts
from dlprof.supervisor.provenance import add_code, environment
from dlprof.supervisor.run import Supervisor
from dlprof.supervisor.trial import Outcome

# The overrides with which `dlprof rerun` puts a recorded config in place.
PLUMBING = re.compile(r"recorded=|~\w+$")


def _make_private(*paths: Path) -> None:
    """Hydra's copies of the config have its credentials."""
    for path in filter(Path.exists, paths):
        with suppress(OSError):
            path.chmod(path.stat().st_mode & 0o700)


def run_job(hydra_config: DictConfig, launch: Launch) -> float:
    """Run one job and return its samples/s, which is what Hydra's sweepers optimise."""
    hydra = HydraConfig.get()
    directory = Path(hydra.runtime.output_dir)
    os.chdir(hydra.runtime.cwd)  # relative paths and modules are the user's, whatever Hydra did
    config = with_scripts_settings(resolved(hydra_config))
    if Secrets(config).out_of(config) != config:
        of_the_sweep = (launch.directory or directory) / "multirun.yaml"
        _make_private(directory / str(hydra.output_subdir), of_the_sweep)
    swept = {
        key: hydra.runtime.choices.get(key) or _plain(OmegaConf.select(hydra_config, key))
        for key in launch.swept_keys
    }
    recorded = launch.recorded.get(str(hydra.runtime.choices.get("recorded")), {})
    swept = recorded.get("swept", {}) | {
        key: value for key, value in swept.items() if key != "recorded"
    }
    is_sweep = directory != launch.directory and not OmegaConf.is_missing(hydra.job, "num")
    title = (
        sweep.job_title(int(hydra.job.num), launch.jobs, Secrets(config).out_of(swept))
        if is_sweep
        else ""
    )
    overrides = [each for each in hydra.overrides.task if not (recorded and PLUMBING.match(each))]
    provenance: schema.Provenance = {
        **recorded,
        "overrides": overrides,
        "swept": swept,
        "links": recipe.links_of(hydra_config),
    }
    display = progress.display(title, config["measure"]["log_every"])
    run = execute(config, directory, provenance, display, launch.cluster)
    if is_sweep:
        sweep.announce(title, run)
    else:
        launch.run = run
    if run.summary["status"] == "interrupted":
        raise KeyboardInterrupt
    return run.rate or math.nan


def execute(
    config: Config,
    directory: Path,
    provenance: schema.Provenance,
    display: Display,
    cluster: Cluster | None,
) -> Run:
    if "" not in sys.path:
        sys.path.append("")  # a user's own workload, under the console script
    workload = targets.create(config["workload"])
    data = prepare_data(config) if "dataset" in getattr(workload, "reads", ["dataset"]) else None
    machine = environment(Path.cwd(), data if isinstance(data, Path) else None, config["seed"])
    if isinstance(data, RemotePath):
        machine["dataset_filesystem"] = {
            "type": data.scheme,
            "mount": data.bucket,
            "path": data.url,
        }
    add_code(machine, config, Path.cwd())
    with interrupts.deferred():
        supervisor = Supervisor(directory, config, machine, display, provenance, cluster)
        try:
            outcome = workload.run(supervisor)
        except ConfigError as error:
            outcome = Outcome("failed", str(error), is_config=True)
        finally:
            display.close()
        supervisor.finish(outcome)
        run = Run(directory, supervisor.records)
        render.write_run_files(run)
    return run


def _plain(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
