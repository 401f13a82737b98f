"""Runs one Hydra job: its workload under a supervisor, and then its report files."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.utils import get_object
from omegaconf import DictConfig, OmegaConf

from dlprof import targets
from dlprof.cli.app import Launch
from dlprof.cli.arguments import PATH_KEY
from dlprof.cli.plan import resolved
from dlprof.errors import ConfigError
from dlprof.options import Config
from dlprof.records import Record
from dlprof.records.progress import Display
from dlprof.records.run import Run
from dlprof.reports import progress, render, sweep
from dlprof.supervisor import interrupts
from dlprof.supervisor.environment import environment
from dlprof.supervisor.run import Supervisor
from dlprof.supervisor.trial import Outcome


def run_job(hydra_config: DictConfig, launch: Launch) -> float:
    """Returns samples/s, which is what Hydra's sweepers optimise."""
    hydra = HydraConfig.get()
    directory = Path(hydra.runtime.output_dir)
    os.chdir(hydra.runtime.cwd)  # relative paths and modules are the user's, whatever Hydra did
    config = resolved(hydra_config)
    swept = {
        key: hydra.runtime.choices.get(key) or _plain(OmegaConf.select(hydra_config, key))
        for key in launch.swept_keys
    }
    is_sweep = directory != launch.directory and not OmegaConf.is_missing(hydra.job, "num")
    title = sweep.job_title(int(hydra.job.num), launch.jobs, swept) if is_sweep else ""
    about = {"overrides": list(hydra.overrides.task), "swept": swept}
    run = execute(config, directory, about, progress.display(title, config["measure"]["log_every"]))
    if is_sweep:
        sweep.announce(title, run)
    if run.summary["status"] == "interrupted":
        raise KeyboardInterrupt
    return run.summary["samples_per_s"] or math.nan if run.summary["status"] == "ok" else math.nan


def execute(config: Config, directory: Path, about: Record, display: Display) -> Run:
    if "" not in sys.path:
        sys.path.append("")  # a user's own workload, under the console script
    workload = targets.create(config["workload"])
    data = _data_location(config) if "dataset" in getattr(workload, "reads", ["dataset"]) else None
    header = about | {
        "config": config,
        "environment": environment(Path.cwd(), data, config["seed"]),
    }
    with interrupts.deferred():
        supervisor = Supervisor(directory, header, display)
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


def _data_location(config: Config) -> Path | None:
    """Where the dataset lies. Sample data is generated here, before anything is timed."""
    places = [
        _prepare(dataset)
        for dataset in (config["dataset"], *(config.get("test_datasets") or {}).values())
    ]
    return next(_existing_paths(config["loader"]), places[0])


def _prepare(node: Any) -> Path | None:
    if not isinstance(node, dict | list):
        return None
    if isinstance(node, dict) and str(node.get("_target_")).startswith("dlprof."):
        target = get_object(node["_target_"])
        if hasattr(target, "prepare"):
            return Path(target.prepare(node))
    inner = [_prepare(child) for child in (node.values() if isinstance(node, dict) else node)]
    return next(filter(None, inner), None) or next(_existing_paths(node), None)


def _existing_paths(node: Any) -> Iterator[Path]:
    for key, value in node.items() if isinstance(node, dict) else ():
        looks_like_path = isinstance(value, str) and (os.sep in value or PATH_KEY.search(str(key)))
        if looks_like_path and os.path.exists(path := os.path.expanduser(value)):
            yield Path(path)


def _plain(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
