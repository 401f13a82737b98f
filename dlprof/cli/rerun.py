"""`dlprof rerun DIR [OVERRIDES...]`: measures a stored run or sweep again."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from dlprof.analysis.comparison import environment_differences
from dlprof.analysis.conclusion import complete_run
from dlprof.analysis.loss import true_steps
from dlprof.analysis.views import View, view_of
from dlprof.cli import app, protection
from dlprof.cli.flags import FULL
from dlprof.config import recipe
from dlprof.config.options import Config
from dlprof.config.script import (
    FROM_SCRIPT,
    borrowed_dataset_config,
    is_from_script,
    why_not_borrowed,
)
from dlprof.errors import ConfigError
from dlprof.records import Json, schema
from dlprof.records.run import Run, find_runs, read_run
from dlprof.reports import words
from dlprof.reports.console import console, text
from dlprof.sandbox import Protection
from dlprof.supervisor.provenance import add_code, environment

SWEEP_FLAGS = ("-m", "--multirun")
WITH_STEPS = ("data", "tune")
# The current config with a recorded one on top. A sweep's overrides are first tried on the default.
PRIMARY = {
    "defaults": ["config", {"recorded": "job0"}, "_self_"],
    "hydra": {"searchpath": [f"file://{app.CONF}"]},
}


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="dlprof rerun",
        description="Measure a stored run or sweep again, from its recorded config, with any "
        "changes. A watched script's loader is borrowed from it, and its steps are replayed.",
    )
    parser.add_argument("directory", metavar="DIR", type=Path, help="the folder of a run or sweep")
    parser.add_argument("overrides", nargs=argparse.REMAINDER, help="KEY=VALUE changes, and -m")
    protection.add_flags(parser)
    arguments = protection.flags_as_keys(arguments)
    options = parser.parse_args([word for word in arguments if word not in (*SWEEP_FLAGS, FULL)])
    given = {
        word.partition("=")[0].lstrip("+~"): word.partition("=")[2] for word in options.overrides
    }
    if "experiment" in given:
        raise ConfigError("A rerun has its own settings, so it takes no experiment. Give the keys.")
    runs = _distinct([_read(each) for each in find_runs(options.directory)], given)
    configs = [_config(run, given) for run in runs]
    _require_credentials(configs, given)
    changes = _changes_since(runs[0])
    steps = _step_overrides(runs[0], given)
    with tempfile.TemporaryDirectory(prefix="dlprof-") as folder:
        Path(folder, "recorded").mkdir()
        about: dict[str, schema.Provenance] = {}
        for nth, (run, config) in enumerate(zip(runs, configs, strict=True)):
            Path(folder, "recorded", f"job{nth}.yaml").write_text(
                recipe.as_yaml(config), encoding="utf-8"
            )
            original: schema.RerunOf = {
                "directory": str(run.directory),
                "config_hash": run.header["config_hash"],
                "changes": changes,
            }
            about[f"job{nth}"] = {
                "rerun_of": original,
                "swept": _kept_swept_values(run, given) if len(runs) > 1 else {},
            }
        Path(folder, "rerun.yaml").write_text(OmegaConf.to_yaml(PRIMARY), encoding="utf-8")
        plumbing = ["--config-path", folder, "--config-name", "rerun"]
        plumbing += [f"~{group}" for group in recipe.GROUPS if group not in given]
        plumbing += [f"recorded={','.join(about)}"]
        is_sweep = len(runs) > 1 or any(word in SWEEP_FLAGS for word in arguments)
        if is_sweep:
            plumbing.insert(0, "-m")
        if FULL in arguments:
            plumbing.append(FULL)
        return app.main([*plumbing, *steps, *options.overrides], about)


def _read(directory: Path) -> Run:
    """Read a run's outline, or all of a watched run, whose step times need its detailed records."""
    run = complete_run(read_run(directory))
    return run if run.origin.is_real_training else run.outline()


def _kept_swept_values(run: Run, given: dict[str, str]) -> Json:
    return {key: value for key, value in run.swept.items() if key not in given}


def _distinct(runs: list[Run], given: dict[str, str]) -> list[Run]:
    """Keep one of each set of jobs that differ only in keys that are now overridden."""
    if not any(key in given for run in runs for key in run.swept):
        return runs
    return list({json.dumps(_kept_swept_values(run, given)): run for run in runs}.values())


def _config(run: Run, given: dict[str, str]) -> DictConfig:
    """Return the recorded config, less the overridden groups, which come from the current files."""
    config, links = run.header["config"], run.header.get("links") or {}
    if not run.origin.can_rerun:
        source = run.origin.made_by
        raise ConfigError(f"{run.directory} came from {source}; call that again instead.")
    if run.origin.is_real_training:
        config = config | {"dataset": _borrowed_dataset(run, given)}
        config["ranks"] = len(run.select(schema.Loader, loader=_loader_name(run, given))) or 1
    is_kept = {key: not (key in recipe.GROUPS and key in given) for key in config}
    is_kept |= dict.fromkeys(Protection().as_config(), False)  # write access is not inherited
    if "loader" in given and is_from_script(config["dataset"]):
        own = {
            key.removeprefix("loader."): link
            for key, link in links.items()
            if key.startswith("loader.") and link == FROM_SCRIPT
        }
        config, is_kept["loader"] = config | {"loader": own}, True
        links = {key: link for key, link in links.items() if not key.startswith("loader.")}
    return recipe.editable_config(
        {key: value for key, value in config.items() if is_kept[key]},
        {key: link for key, link in links.items() if is_kept.get(key.partition(".")[0])},
    )


def _borrowed_dataset(run: Run, given: dict[str, str]) -> Config:
    named = run.select(schema.Loader, loader=_loader_name(run, given))
    loader = next(iter(named or run.select(schema.Loader)), None)
    if loader is None:
        raise ConfigError(f"{run.directory} saw no loader, so there is none to borrow.")
    if reason := why_not_borrowed(loader):
        raise ConfigError(
            f"{reason} Change a copy of the script, and let dlprof prove compare the two."
        )
    return dict(run.header["config"]["dataset"]) | borrowed_dataset_config(
        loader, run.header["environment"]["directory"]
    )


def _loader_name(run: Run, given: dict[str, str]) -> str | None:
    return given.get("dataset.loader") or run.summary.get("loader")


def _step_overrides(run: Run, given: dict[str, str]) -> list[str]:
    """Return an override that replays a watched script's steps, or keeps a run's `step_time`."""
    steps = run.header["config"]["workload"].get("step_time") if "workload" in given else None
    if run.origin.is_real_training:
        results = run.select(schema.Result, loader=_loader_name(run, given))
        steps = _per_inner_batch(view_of(run, results[0])) if results else None
    if (
        not steps
        or "workload.step_time" in given
        or given.get("workload", "data") not in WITH_STEPS
    ):
        return []
    if "loader.batch_size" in given:
        print("The replayed steps are those of the recorded batch size.", file=sys.stderr)
    typed = (
        f"[{','.join(str(round(step, 6)) for step in steps)}]" if isinstance(steps, list) else steps
    )
    return [f"workload.step_time={typed}"]


def _per_inner_batch(view: View) -> list[float] | None:
    """Return the step times, scaled to the DataLoader's batches if a wrapper rebatches them.

    A rerun measures only that inner DataLoader.
    """
    steps, handover = true_steps(view), view.one(schema.Handover)
    if not (steps and handover and "batch_samples" in handover):
        return steps
    print("Stages after the DataLoader are left out, and steps fit its batches.", file=sys.stderr)
    return [step * handover["batch_samples"] / view.batch_size for step in steps]


def _require_credentials(configs: list[DictConfig], given: dict[str, str]) -> None:
    keys = {key for config in configs for key in recipe.withheld_keys(config)}
    if missing := sorted(
        k for k in keys if not any(f"{k}.".startswith(f"{each}.") for each in given)
    ):
        raise ConfigError(
            "Credentials are not recorded, so this run needs them again. Add "
            f"{' '.join(f'{key}=...' for key in missing)} to the command. The run's own "
            ".hydra/config.yaml may still have them."
        )


def _changes_since(run: Run) -> list[schema.Difference]:
    then = run.header["environment"] | {"dataset_filesystem": None}
    is_borrowed = run.origin.is_real_training and os.path.isdir(then["directory"])
    directory = Path(then["directory"]) if is_borrowed else Path.cwd()
    now = environment(directory, None, None)
    if "code" in then:
        add_code(now, run.header["config"], directory)
    changes = environment_differences(then, now)
    lines = ["Changed since that run:", *(f"  {words.difference(each)}" for each in changes)]
    console(sys.stderr).print(
        text("\n".join(lines) if changes else "Code, packages and machine are as in that run.")
    )
    return changes
