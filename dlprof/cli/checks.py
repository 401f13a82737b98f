"""Checks a config before it runs: here, and in a process of its own for what needs torch."""

import json
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from hydra.utils import get_object

from dlprof.cli import protection
from dlprof.config.checking import DeferredImport, check_arguments, check_value
from dlprof.config.options import DOTTED_PATH, Config, Count, Positive, Rule, Target
from dlprof.config.script import FROM_SCRIPT, is_from_script
from dlprof.config.sections import Measure, WhatIf
from dlprof.config.trackers import TRACKERS_OFF
from dlprof.errors import ConfigError
from dlprof.fixes import parse_fixes, plan
from dlprof.supervisor import torchrun
from dlprof.supervisor.processes.launch import Launcher, python_module

MISSING = "???"
MAX_LOCAL_RANKS = 64
Paths = Annotated[
    Any,
    Rule(
        "a list of paths, such as [data/cache]",
        lambda v: isinstance(v, list) and all(isinstance(each, str) for each in v),
    ),
]
# The packaged config's own choices, which are known to import.
KNOWN_GOOD = {
    "torchvision.transforms.ToTensor",
    "torchvision.transforms.Normalize",
    "torchvision.models.resnet18",
    "torch.nn.CrossEntropyLoss",
    "torch.optim.SGD",
    "torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn",
    "dlprof.trial.tiny.tiny",
}


def check(config: Config) -> list[DeferredImport]:
    """Raise for the first fault in `config`. Return the imports that are left to check."""
    check_value("seed", Count, config["seed"])
    check_arguments("measure", Measure, _section(config, "measure"))
    check_arguments("what_if", WhatIf, _section(config, "what_if"))
    check_value("writable", Paths, config.get("writable", []))
    check_value("in_place", bool, config.get("in_place", False))
    _check_ranks(config)
    _check_fixes(config.get("fixes") or [])
    method = _section(config, "mp_context").get("method")
    if method not in (None, *multiprocessing.get_all_start_methods()):
        methods = ", ".join(multiprocessing.get_all_start_methods())
        raise ConfigError(
            f"mp_context: this system cannot start workers by {method}. It has: {methods}."
        )
    imports = list(_check_target("workload", _section(config, "workload")))
    is_ours = not any(each.key == "workload._target_" for each in imports)
    workload = get_object(config["workload"]["_target_"]) if is_ours else None
    for key in getattr(workload, "reads", ("dataset", "loader", "device")):
        imports += _check_target(key, _section(config, key))
    checkpoint = (
        config["model"].get("checkpoint") if "model" in getattr(workload, "reads", ()) else None
    )
    if checkpoint and not os.path.isfile(os.path.expanduser(str(checkpoint))):
        raise ConfigError(f"model.checkpoint: {checkpoint} is not a file. Give one, or null.")
    for name, dataset in _section(config, "test_datasets").items():
        key = f"test_datasets.{name}"
        if name in ("train", "cached"):
            raise ConfigError(f"{key}: dlprof uses that name for the main loader. Choose another.")
        check_value(key, Target, dataset)
        check_value(f"{key}.batch_size", Positive | None, dataset.get("batch_size"))
        imports += _check_target(key, {k: v for k, v in dataset.items() if k != "batch_size"})
    return imports


def _check_fixes(fixes: Any) -> None:
    try:
        plan.read(fixes) if isinstance(fixes, str) else parse_fixes(fixes)
    except ConfigError as error:
        raise ConfigError(f"fixes: {error}") from None


def _check_ranks(config: Config) -> None:
    ranks, total = config["ranks"], _section(config, "loader").get("total_batch_size")
    check_value("ranks", Positive, ranks)
    check_value("loader.total_batch_size", Positive | None, total)
    if ranks > MAX_LOCAL_RANKS and not torchrun.place():
        raise ConfigError(
            f"ranks: {ranks} is over the limit of {MAX_LOCAL_RANKS} on one machine. Use torchrun."
        )
    if total and total % ranks:
        raise ConfigError(
            f"loader.total_batch_size: {total} does not divide among {ranks} ranks. "
            f"Use a multiple, such as {-(-total // ranks) * ranks}."
        )


def _section(config: Config, key: str) -> Config:
    if not isinstance(config.get(key), dict):
        raise ConfigError(
            f"{key}: expected a mapping, and got {config.get(key)!r}. See dlprof --help."
        )
    return dict(config[key])


def _check_target(key: str, node: Any) -> Iterator[DeferredImport]:
    if isinstance(node, list):
        for nth, item in enumerate(node):
            yield from _check_target(f"{key}.{nth}", item)
    if node == MISSING:
        example = "my_module.MyClass" if key.endswith("_target_") else "..."
        raise ConfigError(f"{key} needs a value. Add {key}={example} to the command.")
    if not isinstance(node, dict):
        return
    for name, value in node.items():
        yield from _check_target(f"{key}.{name}", value)
    if "_target_" not in node or node["_target_"] in KNOWN_GOOD:
        return
    path = node["_target_"]
    check_value(f"{key}._target_", Annotated[str, DOTTED_PATH], path)
    options = {name: value for name, value in node.items() if not str(name).startswith("_")}
    if key == "loader":
        options.pop("total_batch_size", None)  # it reaches the loader as batch_size
        options = {name: value for name, value in options.items() if value != FROM_SCRIPT}
    if not path.startswith("dlprof."):
        yield DeferredImport(f"{key}._target_", path, tuple(options))
        return
    try:
        target = get_object(path)
    except ImportError:
        raise ConfigError(f"{key}._target_: dlprof has no {path}.") from None
    yield from check_arguments(key, target, options)


def check_imports(imports: list[DeferredImport], configs: list[Config]) -> None:
    """Check imports and devices in a subprocess. Leave a crash or hang for the trial to explain."""
    devices = sorted({config["device"].get("kind") for config in configs} & {"cuda", "mps"})
    if not imports and not devices:
        return
    if sys.stderr.isatty():
        print("Checking the config...", file=sys.stderr)
    request = {"imports": [asdict(each) for each in dict.fromkeys(imports)], "devices": devices}
    # A target may be defined in the user's script, and importing it runs the script.
    scripts = [config for config in configs if is_from_script(config["dataset"])]
    launcher = Launcher(protection=protection.agreed_for(scripts[0]) if scripts else None)
    verdict = launcher.scratch / "verdict"
    try:
        with (launcher.scratch / "output").open("wb") as output:
            command = python_module("dlprof.trial.preflight", json.dumps(request), verdict)
            process = launcher.start(command, output, Path.cwd(), TRACKERS_OFF if scripts else {})
        with suppress(subprocess.TimeoutExpired):
            process.wait(Measure(**configs[0]["measure"]).startup_limit)
        if verdict.exists():
            raise ConfigError(json.loads(verdict.read_text()))
    finally:
        launcher.close()
