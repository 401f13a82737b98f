"""`dataset=script`: runs a script as a trial's rank, until it iterates its training loader."""

import ast
import multiprocessing
import os
import re
import runpy
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import distributed
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    get_worker_info,
)

from dlprof.config.options import Config
from dlprof.config.trackers import TRACKERS_OFF
from dlprof.datasets import script
from dlprof.errors import ConfigError
from dlprof.instrument.core.hooks import on_every_subclass
from dlprof.instrument.dataloader import hooks
from dlprof.instrument.dataloader.hooks import Layer
from dlprof.instrument.script import naming, origins
from dlprof.system.machine import loopback_variables
from dlprof.trial import subclasses

# A script that finds these takes one device, and does not scale its batch to all that there are.
AS_A_RANK = {
    **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK"), "0"),
    **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), "1"),
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "29500",  # to read; nothing listens there
}
READS_ITS_RANK = re.compile(r"""["'](LOCAL_)?RANK["']""")
LIGHTNING = ("lightning.fabric", "lightning_fabric")


def run_as_one_rank(file: Path, scratch: Path, is_distributed: bool | None) -> None:
    """Patch torch so that a distributed script runs as one rank, in this process. If
    `is_distributed` is None, the script's source decides."""
    join = distributed.init_process_group

    def join_once(backend: str | None = None, *_args: Any, **_kwargs: Any) -> None:
        if not distributed.is_initialized():
            _set_defaults(loopback_variables())
            is_missing = backend == "nccl" and not distributed.is_nccl_available()  # as on a Mac
            store = distributed.FileStore(str(scratch / "own store"), 1)
            join("gloo" if is_missing else backend, store=store, rank=0, world_size=1)

    def run_here(
        fn: Callable[..., Any],
        args: tuple[Any, ...] = (),
        *_args: Any,
        start_method: str = "spawn",
        **_kwargs: Any,
    ) -> None:
        multiprocessing.set_start_method(start_method, force=True)  # as a started rank inherits it
        fn(int(os.environ.get("LOCAL_RANK", 0)), *args)

    for module in (distributed, distributed.distributed_c10d, distributed.device_mesh):
        vars(module)["init_process_group"] = join_once
    torch.multiprocessing.spawn = torch.multiprocessing.start_processes = run_here
    sys.meta_path.insert(0, _LightningFinder())
    if is_distributed is None:
        is_distributed = bool(READS_ITS_RANK.search(file.read_text(errors="replace")))
    if is_distributed:
        _set_defaults(AS_A_RANK)


def _set_defaults(variables: dict[str, str]) -> None:
    for name, value in variables.items():
        os.environ.setdefault(name, value)


class _LightningFinder:
    """Sets LOCAL_RANK as Lightning is imported, or it would rerun the script for each further
    device. It is not set otherwise, because other libraries take it as the sign of a launcher."""

    def find_spec(self, name: str, *_args: Any) -> None:
        if name in LIGHTNING:
            os.environ.setdefault("LOCAL_RANK", "0")


PLAIN_SETTINGS = (
    "num_workers",
    "prefetch_factor",
    "persistent_workers",
    "pin_memory",
    "in_order",
    "timeout",
)


def borrow(
    options: Config,
    scratch: Path,
    is_distributed: bool,
    work: Callable[[], NoReturn],
    fail: Callable[[BaseException], NoReturn],
) -> NoReturn:
    """Run the script until it iterates the wanted loader, and call `work` inside that iter().

    Leaving iter() by an exception would close the script's files, and restore `__main__` so that
    spawn could not pickle its classes.
    """
    wanted, names = options.get("loader"), naming.LoaderNames()
    seen: dict[str, Any] = {}

    def take(loader: Any, name: str) -> NoReturn:
        guard.remove()
        script.borrowed_parts.update(_loader_config(loader), name=name, has_guard=_is_guarded(file))
        with torch.inference_mode(False), torch.enable_grad():
            work()

    def on_iter(own_iter: Callable[[Any], Any], loader: Any) -> Any:
        if not script.borrowed_parts and get_worker_info() is None:
            seen[name := names.of(loader)] = loader
            if wanted == names.numbered[name]:  # as an earlier release called it
                take(loader, name)
            if not wanted and torch.is_grad_enabled() and not naming.NOT_TRAINING.search(name):
                take(loader, name)
            for other in (
                origins.live_dataloaders() if wanted else ()
            ):  # it need not wait for its turn
                seen.setdefault(naming.suggested_name(other), other)
            if wanted in seen:
                take(seen[wanted], wanted)
            seen.update(dict.fromkeys(seen))  # the script must be free to drop its loaders
        return own_iter(loader)

    def hook_class(kind: type) -> None:
        if "__iter__" in vars(kind):
            hooks.ITER.in_class(kind).subscribe(Layer.BORROWING, on_iter)

    def give_up(when: str) -> NoReturn:
        what = f"a loader named {wanted}" if wanted else "a training DataLoader"
        others = f" Choose with dataset.loader= one of: {', '.join(seen)}." if seen else ""
        fail(ConfigError(f"dataset=script: {file.name} {when} without iterating {what}.{others}"))

    def on_step(*_: Any) -> None:
        callers = (frame.f_globals.get("__name__", "") for frame in origins.frames())
        # That takes a step with no effect, to give the optimizer a state.
        if not any(name.startswith("torch.distributed.checkpoint") for name in callers):
            give_up("began to train")

    guard = register_optimizer_step_pre_hook(on_step)
    origins.note_constructions(DataLoader)
    subclasses.note_calls()
    on_every_subclass(DataLoader, hook_class)
    os.chdir(Path(options.get("directory") or ".").expanduser())
    file = _file_of(options)
    os.environ.update(TRACKERS_OFF)
    run_as_one_rank(file, scratch, is_distributed or options.get("as_a_rank"))
    sys.argv = [str(file), *map(str, options.get("args") or [])]
    try:
        if options.get("module"):
            runpy.run_module(options["module"], run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = str(file.parent)
            runpy.run_path(str(file), run_name="__main__")
    except SystemExit as ending:
        give_up(
            f"exited with status {ending.code} (check dataset.args)" if ending.code else "ended"
        )
    give_up("ended")


def _file_of(options: Config) -> Path:
    if not options.get("module"):
        return Path(options["path"]).expanduser().absolute()
    sys.path[0] = os.getcwd()
    spec = find_spec(options["module"])
    if spec is None or not spec.origin:
        raise ConfigError(
            f"dataset.module: there is no module {options['module']} in {Path.cwd()}."
        )
    return Path(spec.origin.replace("__init__.py", "__main__.py"))


def _loader_config(loader: Any) -> Config:
    """Return the loader as keys of `loader=torch`. torch's own samplers become plain settings."""
    parts = {name: getattr(loader, name) for name in PLAIN_SETTINGS}
    parts |= {
        name: getattr(loader, name)
        for name in ("dataset", "collate_fn", "worker_init_fn", "generator")
    }
    batches, sampler = loader.batch_sampler, loader.sampler
    parts |= {
        "batch_size": None,
        "drop_last": False,
        "shuffle": False,
        "sampler": None,
        "batch_sampler": None,
    }
    if type(batches) is BatchSampler:
        sampler = batches.sampler
        parts |= {"batch_size": batches.batch_size, "drop_last": batches.drop_last}
    elif batches is not None:
        parts["batch_sampler"], sampler = batches, None
    if (
        type(sampler) is RandomSampler
        and not sampler.replacement
        and len(sampler) == len(loader.dataset)
    ):
        parts["shuffle"] = True
    elif type(sampler) is not SequentialSampler and not isinstance(loader.dataset, IterableDataset):
        parts["sampler"] = sampler
    parts |= subclasses.parts_of(loader, parts)
    context = loader.multiprocessing_context
    method = context and context.get_start_method()
    if method not in multiprocessing.get_all_start_methods():  # such as MONAI's, for threads
        method = multiprocessing.get_start_method(allow_none=True)
    return parts | {"method": method, "is_stream": isinstance(loader.dataset, IterableDataset)}


def _is_guarded(file: Path) -> bool:
    """Return whether the script's top level is now inside `if __name__ == "__main__":`."""
    frame: Any = sys._getframe()
    while frame and not (
        frame.f_code.co_name == "<module>" and frame.f_code.co_filename == str(file)
    ):
        frame = frame.f_back
    return frame is not None and any(
        isinstance(node, ast.If)
        and "__name__" in ast.unparse(node.test)
        and node.lineno <= frame.f_lineno <= (node.end_lineno or 0)
        for node in ast.parse(file.read_bytes()).body
    )
