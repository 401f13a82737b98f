"""Builds a script's subclass of DataLoader again, by the script's own call with some changes."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from dlprof.config import targets
from dlprof.config.options import Config
from dlprof.errors import ConfigError
from dlprof.instrument.core.hooks import hook
from dlprof.instrument.core.side_table import SideTable
from dlprof.loaders.sampling import build_sampler

NAMES = list(inspect.signature(DataLoader.__init__).parameters)[1:]
ONLY_WITH_WORKERS = ("prefetch_factor", "persistent_workers", "timeout", "multiprocessing_context")
BUILDERS: dict[str, Callable[[Any, Any], Any]] = {
    "sampler": build_sampler,
    "batch_sampler": build_sampler,
    "generator": lambda config, _: targets.create(config),
}

_calls: SideTable[tuple[tuple[Any, ...], Config]] = SideTable()


def note_calls() -> None:
    def new(kind: type, /, *args: Any, **kwargs: Any) -> Any:
        loader: Any = object.__new__(kind)
        _calls.put(loader, (args, kwargs))
        return loader

    DataLoader.__new__ = staticmethod(new)  # type: ignore[assignment, method-assign]


def parts_of(loader: Any, plain: Config) -> Config:
    """Return the parts that differ from `plain`, since a subclass may add samplers of its own."""
    if type(loader) is DataLoader or (noted := _calls.get(id(loader))) is None:
        return {"subclass": None}
    call = _by_name(type(loader), *noted)
    parts: Config = {}
    if call.get("batch_sampler") is None and "batch_size" in call:
        parts = {"batch_size": call["batch_size"], "batch_sampler": None}
        parts |= {"sampler": call.get("sampler"), "drop_last": bool(call.get("drop_last"))}
        parts |= {"shuffle": bool(call.get("shuffle"))}
    return parts | {"subclass": SubclassFactory(type(loader), call, plain | parts)}


def _by_name(kind: type, args: tuple[Any, ...], kwargs: Config) -> Config:
    """Return a call's arguments by name. Those that `kind` only passes on get DataLoader's."""
    own = [p.name for p in _parameters(kind) if p.kind is p.POSITIONAL_OR_KEYWORD]
    names = own + [name for name in NAMES if name not in own]
    return dict(zip(names, args, strict=False)) | kwargs


def _parameters(kind: Any) -> list[inspect.Parameter]:
    return list(inspect.signature(kind.__init__).parameters.values())[1:]


def _init_with_changes(init: Callable[..., None], changes: Config, has_workers: bool) -> Any:
    def overruled(self: Any, /, *args: Any, **kwargs: Any) -> None:
        init(self, **_usable(dict(zip(NAMES, args, strict=False)) | kwargs | changes, has_workers))

    return overruled


def _usable(call: Config, has_workers: bool) -> Config:
    if not has_workers:
        return {key: value for key, value in call.items() if key not in ONLY_WITH_WORKERS}
    # The default is now that of mp_context.
    return call | dict.fromkeys(call.keys() & {"multiprocessing_context"})


@dataclass(frozen=True)
class SubclassFactory:
    """Repeats the script's call of its DataLoader subclass, with the settings that changed."""

    kind: type
    call: Config
    scripts: Config  # the script's settings, by the keys of `loader=torch`

    def __call__(self, settings: Config) -> Any:
        changes = {
            key: self._value(key, value, settings["dataset"])
            for key, value in settings.items()
            if key in self.scripts and key != "dataset" and self._is_changed(key, value)
        }
        own = {key: value for key, value in changes.items() if self._takes(key)}
        others = {key: value for key, value in changes.items() if key not in own}
        has_workers = bool(settings["num_workers"])
        with ExitStack() as undo:
            if others:  # it has other names for them, or none, so DataLoader is told directly
                hook(
                    DataLoader,
                    "__init__",
                    lambda i: _init_with_changes(i, others, has_workers),
                    undo,
                )
            loader = self.kind(**_usable(self.call | own, has_workers))
        for key, value in _usable(others, has_workers).items():
            if getattr(loader, key, None) != value:
                raise ConfigError(
                    f"loader.{key}: the script's {self.kind.__name__} does not let it be set. "
                    "Leave it as it is, or add loader.subclass=null to measure a plain DataLoader."
                )
        return loader

    def _is_changed(self, key: str, value: Any) -> bool:
        if isinstance(value, dict) and value.get("name") == key:  # it names the script's part
            return False
        own = self.scripts[key]
        return bool(value != (own or 2 if key == "prefetch_factor" else own))

    def _takes(self, key: str) -> bool:
        return any(p.name == key or p.kind is p.VAR_KEYWORD for p in _parameters(self.kind))

    @staticmethod
    def _value(key: str, value: Any, dataset: Any) -> Any:
        if not isinstance(value, dict | str):
            return value
        return BUILDERS[key](value, dataset) if key in BUILDERS else targets.function(value)
