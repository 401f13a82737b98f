"""Fills a `dataset=script` config with the script's own loader settings, and refuses overrides
that cannot take effect."""

import functools
import inspect
import json
import platform
import sys
import time
from pathlib import Path

from hydra.utils import get_object

from dlprof.cli import checks, protection
from dlprof.config.options import Config
from dlprof.config.script import FROM_SCRIPT, is_from_script
from dlprof.errors import ConfigError
from dlprof.reports.console import console, text
from dlprof.reports.progress import MessageDisplay
from dlprof.storage import environments
from dlprof.supervisor.nodes import POLL_S
from dlprof.supervisor.nodes.local import LocalNode
from dlprof.supervisor.processes.awake import Clock
from dlprof.system.machine import default_start_method
from dlprof.wire import events

OUTPUT_LINES_SHOWN = 15


def with_scripts_settings(config: Config) -> Config:
    if not is_from_script(config["dataset"]):
        return config
    allowed = protection.agreed_for(config).as_config()
    request = {key: config[key] for key in ("dataset", "measure")} | allowed
    own = _script_settings(json.dumps(request), config["ranks"] > 1)
    given = {key: value for key, value in config["loader"].items() if value != FROM_SCRIPT}
    is_ours = given["_target_"].startswith("dlprof.")
    accepted = inspect.signature(get_object(given["_target_"])).parameters if is_ours else {}
    defaults = {key: own[key] for key in config["loader"].keys() & own.keys() & accepted.keys()}
    if "prefetch_factor" in defaults:  # a script with no workers has none to go by
        defaults["prefetch_factor"] = defaults["prefetch_factor"] or 2
    method = config["mp_context"].get("method") or own["method"]
    filled = (
        config
        | allowed
        | {
            "loader": defaults | given,
            "mp_context": config["mp_context"] | {"method": method},
        }
    )
    _refuse_ineffective(given, filled, own)
    checks.check(filled)  # another kind of loader may not take the script's values
    return filled


def _refuse_ineffective(given: Config, config: Config, own: Config) -> None:
    loader = config["loader"]
    for part, keys in {
        "batch_sampler": ("batch_size", "total_batch_size", "drop_last", "shuffle", "sampler"),
        "sampler": ("shuffle",),
    }.items():
        for key in keys if own[part] and loader.get(part) == own[part] else ():
            if given.get(key) is not None:
                raise ConfigError(
                    f"loader.{key} would have no effect, because the script's own {part} decides "
                    f"that. Change it through dataset.args, or add loader.{part}=null."
                )
    if own["is_stream"] and "shuffle" in given:
        raise ConfigError("loader.shuffle would have no effect on the script's iterable dataset.")
    method = config["mp_context"]["method"] or default_start_method()
    if (
        method != "fork"
        and loader.get("num_workers")
        and "persistent_workers" in loader
        and not own["has_guard"]
    ):
        raise ConfigError(
            f"mp_context={method} is unsafe here: each worker would run the whole script again. "
            'Put its work under if __name__ == "__main__":, or use mp_context=fork.'
        )


@functools.cache
def _script_settings(request: str, is_distributed: bool) -> Config:
    """Run the script's set-up once, in its own process, and return its loader's settings."""
    config = json.loads(request) | {"ranks": 1}
    name = config["dataset"]["module"] or config["dataset"]["path"]
    if gaps := environments.describe_gaps(config["dataset"].get("environment")):
        print(gaps, file=sys.stderr)
    print(f"Running {name} until it iterates its loader...", file=sys.stderr, flush=True)
    spec = {
        "config": config,
        "task": {"_target_": "dlprof.trial.tasks.describe_script"},
        "is_distributed": is_distributed,
    }
    node = LocalNode(spec, range(1), Path.cwd(), platform.node(), Clock())
    heard: list[events.Event] = []
    try:
        while not (ends := [event for event in heard if event["event"] == "end"]):
            time.sleep(POLL_S)
            for event in node.poll():
                if event["event"] == "remark":
                    MessageDisplay().remark(event["message"])
                elif event["event"] != "pulse":
                    heard.append(event)
    finally:
        node.close()
    if ends[0]["status"] != "ok":
        output = [line for event in heard if event["event"] == "output" for line in event["lines"]]
        prefix = "" if ends[0].get("is_config") else f"{name} failed before it reached its loader: "
        raise ConfigError("\n".join([f"{prefix}{ends[0]['error']}", *output[-OUTPUT_LINES_SHOWN:]]))
    own = next(event["settings"] for event in heard if event["event"] == "script")
    took = (
        f"Took {own['name']} (batch_size={own['batch_size']}, num_workers={own['num_workers']}); "
        "dataset.loader=NAME picks another. The script's set-up runs once for each trial, outside "
        "the figures. Training does not run, and experiment trackers are switched off."
    )
    console(sys.stderr).print(text(took))
    return own
