"""Names a script's loaders as its author would."""

import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from dlprof.instrument.core.hooks import defining_class
from dlprof.instrument.core.side_table import SideTable
from dlprof.instrument.loaders.adapters import adapter_for
from dlprof.instrument.loaders.base import BatchFunction
from dlprof.instrument.loaders.describe import harmless_length, shuffles
from dlprof.instrument.objects.walk import fields, pipeline_stages
from dlprof.instrument.script import origins
from dlprof.records import schema
from dlprof.system.code_owners import is_installed, is_library

NOT_TRAINING = re.compile(r"(^|[\W_])(val|eval|test|predict)", re.IGNORECASE)
TRAINING = re.compile(r"train", re.IGNORECASE)
OWN_ITER = (
    "{} has an __iter__ of its own, which dlprof leaves as it is. The figures are those of the "
    "DataLoader inside it, so what that method does to a batch counts as part of the step."
)
TRAINING_ARGUMENTS = ("num_workers", "prefetch_factor", "persistent_workers", "pin_memory")


def add_script_facts(facts: schema.LoaderFacts, loader: Any, name: str) -> None:
    if NOT_TRAINING.search(name):
        facts["is_training"] = False
    if precedes_training(name):
        facts["precedes_training"] = True
    if isinstance(loader, BatchFunction):
        facts["built_at"] = loader.place
        return
    adapter = adapter_for(loader)
    configured = adapter.configured_by(loader)
    if not (place := origins.place_of(configured)).startswith(":"):
        facts["built_at"] = place
    if (origin := origins.origin_of(configured)) and origin.is_by_trainer:
        facts["spelling"] = {key: f"dataloader_{key}={{}}" for key in TRAINING_ARGUMENTS}
    iterating = defining_class(type(loader), "__iter__") or DataLoader
    is_users = iterating is not DataLoader and not is_installed(iterating)
    if is_users and adapter.data_loader(loader) is loader:
        facts["notes"] = [*facts["notes"], OWN_ITER.format(iterating.__name__)]


def precedes_training(name: str) -> bool:
    """Return whether another loader than `name` is built, and named for training as this is not.

    A loader that runs before that one may only be gathering statistics.
    """
    others = () if TRAINING.search(name) else origins.live_dataloaders()
    built = (origin.name or "" for each in others if (origin := origins.origin_of(each)))
    return any(map(TRAINING.search, built))


class LoaderNames:
    """Gives each loader a name of its own, which a loader that is built anew inherits."""

    def __init__(self) -> None:
        self._named: SideTable[str] = SideTable()
        self._known: dict[str, tuple[_Kind, int | None, str]] = {}  # also length, and loop
        self.numbered: dict[str, str] = {}  # what each would be called without its role

    def of(self, loader: Any) -> str:
        adapter = adapter_for(loader)
        subject, dataset = adapter.known_as(loader), adapter.dataset(loader)
        if (name := self._named.get(id(subject))) is None:
            own = adapter.settings(loader) if adapter.data_loader(loader) is None else {}
            settings = (
                own.get(key, getattr(subject, key, None)) for key in ("batch_size", "num_workers")
            )
            place = (origins.origin_of(subject) or origins.current_site()).place
            kind = _Kind(suggested_name(subject), place, type(dataset), *settings)
            name = self._choose(
                subject, kind, harmless_length(dataset), origins.current_site().place
            )
            self._named.put(subject, name)
        return name

    def rename(self, loader: Any, name: str) -> None:
        self._named.put(loader, name)

    def _choose(self, loader: Any, kind: "_Kind", size: int | None, loop: str) -> str:
        """Pick a name. This reads copies of the tables, as other threads may be naming too."""
        known, in_use = self._known.copy(), set(self._named.copy().values())
        role = _role(loader, kind, [other for other, _, _ in known.values()])
        alike = [
            (name, was, where)
            for name, (other, was, where) in known.items()
            if other == kind and (role == name or "validation" not in (role, name))
        ]
        # A loader of another length is the next shard if it takes over the same loop.
        heirs = [name for name, was, _ in alike if was == size]
        heirs += [name for name, _, where in alike if where == loop and name not in in_use]
        nth = 1 + sum(other.name == kind.name for other, _, _ in known.values())
        numbered = kind.name if nth == 1 else f"{kind.name} #{nth}"
        name = heirs[0] if heirs else role if role and role not in known else numbered
        self._known[name] = kind, size, loop
        self.numbered.setdefault(name, numbered)
        return name


class _Kind(NamedTuple):
    name: str
    place: str
    dataset: type
    batch_size: Any = None
    workers: Any = None


def _role(loader: Any, kind: _Kind, earlier: list[_Kind]) -> str | None:
    """Return "train" or "validation" for one of several loaders from one line, if its name does not
    tell them apart."""
    if TRAINING.search(kind.name) or NOT_TRAINING.search(kind.name):
        return None
    siblings = [
        other
        for other in origins.live_dataloaders()
        if other is not loader and getattr(origins.origin_of(other), "place", None) == kind.place
    ]
    is_second = any((other.name, other.place) == (kind.name, kind.place) for other in earlier)
    has_no_name = "@" in kind.name
    if not (is_second or has_no_name or any(not _variables_holding(other) for other in siblings)):
        return None
    if not torch.is_grad_enabled():
        return "validation"
    if shuffles(loader):
        return "train" if has_no_name or not all(map(shuffles, siblings)) else None
    return "validation" if any(map(shuffles, siblings)) else None


def suggested_name(loader: Any) -> str:
    """Return the outermost variable that holds the loader, else a name from where it was built."""
    origin, held = (
        origins.origin_of(loader) or origins.ConstructionSite("", None),
        _variables_holding(loader),
    )
    kind = type(getattr(loader, "dataset", loader)).__name__
    if origin.name in held or (origin.name and origins.ROLE.match(origin.name)):
        return str(origin.name)
    place = Path(origin.place or origins.current_site().place).name
    return next(iter(held), origin.name or f"{kind}@{place}")


def _variables_holding(loader: Any) -> list[str]:
    users = [frame for frame in origins.frames() if not is_library(frame.f_code.co_filename)]
    return [
        name
        for frame in reversed(users)
        for name, value in _variables(frame)
        if name != "self" and (value is loader or _wraps(value, loader))
    ]


def _variables(frame: FrameType) -> Iterator[tuple[str, Any]]:
    """Yield a frame's variables, after the entries of small dicts such as `loaders["val"]`."""
    variables = frame.f_globals | _locals_of(frame)
    for name, value in variables.items():
        if type(value) is dict and len(value) <= 8:
            entries = value.copy().items()
            yield from ((f"{name}[{key}]", item) for key, item in entries if type(key) is str)
    yield from variables.items()


def _locals_of(frame: FrameType) -> dict[str, Any]:
    """Copy a frame's locals. Before Python 3.13, reading them fills the function's `locals()` dict,
    which would keep alive what it later deletes, such as a model on the GPU."""
    code = frame.f_code
    if sys.version_info >= (3, 13) or not code.co_flags & inspect.CO_OPTIMIZED:
        return dict(frame.f_locals)
    if "locals" in code.co_names or "exec" in code.co_names:  # it may be using that dict
        return {}
    snapshot = frame.f_locals
    copy = dict(snapshot)
    if sys.getrefcount(snapshot) <= 3:  # the frame's, this variable's and this call's
        snapshot.clear()
    return copy


def _wraps(value: Any, loader: Any) -> bool:
    """Return whether `value` wraps `loader`, as Accelerate's and WebDataset's loaders do."""
    if "Loader" not in type(value).__name__:
        return False
    inner = (fields(value).get("base_dataloader"), *pipeline_stages(value))
    return any(each is loader for each in inner)
