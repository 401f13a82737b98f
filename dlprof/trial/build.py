"""Builds the measured pipeline from a config."""

import multiprocessing
import random
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from dlprof.config import targets
from dlprof.config.options import Config
from dlprof.config.script import is_from_script
from dlprof.datasets import preparation
from dlprof.errors import ConfigError
from dlprof.fixes import parse_fixes, plan
from dlprof.instrument.core.session import Session
from dlprof.instrument.loaders.describe import length
from dlprof.instrument.loaders.devices import Device
from dlprof.storage.remote_forks import requests_in_a_helper


@dataclass
class Trial:
    """The session, config and device that a task works with."""

    session: Session
    config: Config
    local_rank: int

    @cached_property
    def device(self) -> Device:
        device: Device = targets.create(self.config["device"]).open(self.local_rank)
        return device

    def seed(self, by_rank: bool = True) -> None:
        seed = self.config["seed"] + (self.session.rank if by_rank else 0)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed)

    def use_start_method(self) -> None:
        """Make `mp_context` the default, so that it reaches users' loaders and datasets' locks."""
        if self.config["mp_context"].get("method"):
            context = targets.create(self.config["mp_context"])
            multiprocessing.set_start_method(context.get_start_method(), force=True)


class Pipeline:
    """A dataset that has been built, and the means to build its loader."""

    def __init__(
        self, trial: Trial, dataset: Config, loader: Config, has_device: bool = True
    ) -> None:
        self._trial = trial
        trial.session.announce("building the dataset")
        if total := (loader := dict(loader)).pop("total_batch_size", None):
            loader["batch_size"] = total // trial.session.ranks
        if loader.get("pin_memory") is True and (
            not has_device or trial.config["device"].get("kind") == "cpu"
        ):
            loader["pin_memory"] = False  # it would make a CUDA context, for no transfer
        self._factory = targets.factory(loader)
        self._dataset_parameter = targets.unbound_parameter(self._factory, "dataset")
        self.dataset: Any = None
        self.dataset_build_s: float | None = None
        if self._dataset_parameter:  # otherwise the loader brings its own data
            if preparation.may_bring_its_own_data(loader):
                with requests_in_a_helper():
                    preparation.prepare(dataset)
            trial.seed(by_rank=False)  # ranks must agree on a random split
            trial.use_start_method()
            make = targets.factory(dataset)  # imports modules, which is not building
            began = time.perf_counter()
            with requests_in_a_helper():
                self.dataset = _usable(make(), dataset["_target_"])
            if not is_from_script(dataset):  # whose set-up is no part of the figures
                self.dataset_build_s = time.perf_counter() - began

    def loader(self) -> Iterable[Any]:
        self._trial.seed()  # the order of samples must not depend on the model
        self._trial.use_start_method()
        if self._dataset_parameter:
            loader = targets.call_with(self._factory, self._dataset_parameter, self.dataset)
        else:
            loader = self._factory()
        if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
            raise ConfigError(
                f"loader._target_ gave a {type(loader).__name__}, which cannot be iterated. "
                "It must return a DataLoader or another iterable of batches."
            )
        return _with_fixes(loader, self._trial.config.get("fixes"))  # type: ignore[no-any-return]


def _with_fixes(loader: Any, chosen: Any) -> Any:
    """Return the loader with the `chosen` fixes, which are a list or the path of a plan."""
    if not chosen:
        return loader
    from dlprof.fixes import apply, fixed_loader
    from dlprof.fixes.guards.iterator import History

    if reason := fixed_loader.why_not_fixable(loader):
        raise ConfigError(f"fixes: none can be applied, because {reason}.")
    if isinstance(chosen, str):
        return fixed_loader.make_fixed_loader(
            loader, apply.select_fixes(loader, plan.read(chosen), History())
        )
    for name, reason in fixed_loader.refusals(loader, parse_fixes(chosen)).items():
        raise ConfigError(f"fixes: {name} cannot be applied, because {reason}. Leave it out.")
    return fixed_loader.make_fixed_loader(loader, parse_fixes(chosen))


class _Stream(IterableDataset[Any]):
    """Wraps an iterable, since DataLoader takes only an IterableDataset for a stream."""

    def __init__(self, dataset: Iterable[Any]) -> None:
        self.dataset = dataset

    def __iter__(self) -> Any:
        return iter(self.dataset)


def _usable(dataset: Any, target: str) -> Any:
    if isinstance(dataset, DataLoader):
        raise ConfigError(
            f"dataset._target_: {target} gave a DataLoader, not a dataset. "
            f"Measure it with: loader=custom loader._target_={target}"
        )
    if isinstance(dataset, IterableDataset):
        return dataset
    if length(dataset) == 0:
        raise ConfigError(
            f"dataset: {target} has no samples (its length is 0). Check its arguments."
        )
    getitem = getattr(type(dataset), "__getitem__", None)
    has_own_getitem = getitem not in (None, torch.utils.data.Dataset.__getitem__)
    if has_own_getitem or hasattr(dataset, "__getitems__"):
        return dataset
    if isinstance(dataset, Iterable):
        return _Stream(dataset)
    raise ConfigError(
        f"dataset._target_: {target} gave a {type(dataset).__name__}, which has neither "
        "__getitem__ nor __iter__. It must return a map-style or iterable dataset."
    )
