"""Records where in the user's code each loader was built."""

import linecache
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from dlprof.instrument.core.guard import quietly
from dlprof.instrument.core.hooks import Call, around
from dlprof.instrument.core.ownership import is_inside_loader
from dlprof.instrument.core.side_table import SideTable
from dlprof.instrument.objects.walk import fields
from dlprof.instrument.script.methods import for_class_and_subclasses, hook_method
from dlprof.system.code_owners import is_installed, is_library

ASSIGNMENT = re.compile(r"\s*(?:self\.)?(\w+)\s*(?::[^=]+)?=[^=]")
ROLE = re.compile(r"(?:get_)?((?:train|val|eval|test|predict)\w*?_?(?:data)?loader)$")


class ConstructionSite(NamedTuple):
    place: str  # file and line of the user's code that led to its construction
    name: str | None  # that line's variable, or a function such as val_dataloader
    builder: str = ""  # the module that called its class
    is_by_trainer: bool = False


_origins: SideTable[tuple[ConstructionSite, "weakref.ref[Any]"]] = SideTable()


def note_constructions(base: type) -> None:
    def hook_class(kind: type) -> None:
        if "__init__" in vars(kind) and (kind is base or is_installed(kind)):
            hook_method(kind, "__init__", _noting_construction)

    for_class_and_subclasses(base, hook_class)


def note_transforms(module: type) -> None:
    """Record where torchvision's transforms are built. `module` is torch.nn.Module, from which most
    of them derive."""

    def noting(construct: Callable[..., None]) -> Callable[..., None]:
        noted = _noting_construction(construct)

        def choose(self: Any, /, *args: Any, **kwargs: Any) -> None:
            is_a_transform = type(self).__module__.startswith("torchvision.transforms")
            (noted if is_a_transform else construct)(self, *args, **kwargs)

        return choose

    hook_method(module, "__init__", noting)


@around
def _noting_construction(construct: Call, built: Any, /, *args: Any, **kwargs: Any) -> None:
    construct(built, *args, **kwargs)
    quietly(_note, built)


def _note(loader: Any) -> None:
    if id(loader) not in _origins and not is_inside_loader():
        _origins.put(loader, (current_site(), weakref.ref(loader)))


def live_dataloaders() -> list[Any]:
    """Return the recorded DataLoaders that are still alive."""
    loaders = (loader() for _, loader in _origins.copy().values())
    return [loader for loader in loaders if _is_torchs(loader)]


def _is_torchs(loader: Any) -> bool:
    return issubclass(type(loader), sys.modules["torch"].utils.data.DataLoader)


def origin_of(loader: Any) -> ConstructionSite | None:
    noted = _origins.get(id(loader))
    return noted[0] if noted else None


def place_of(loader: Any) -> str:
    """Return the file and line that built the loader. If Accelerate or Lightning rebuilt it, return
    the original's, where its settings are."""
    origin = origin_of(loader) or current_site()
    if origin.builder.startswith(("accelerate", "lightning", "pytorch_lightning")):
        for other in live_dataloaders():
            if _is_alike(other, loader) and (first := origin_of(other)):
                return first.place
    return origin.place


def _is_alike(first: Any, second: Any) -> bool:
    one, other = fields(first), fields(second)
    datasets = (other.get("dataset"), fields(other.get("dataset")).get("dataset"))
    is_same_data = any(one.get("dataset") is each for each in datasets)
    return is_same_data and one.get("num_workers") == other.get("num_workers")


def current_site() -> ConstructionSite:
    stack = [frame for frame in frames() if not _module(frame).startswith("dlprof.")]
    role = next((match[1] for f in stack if (match := ROLE.match(f.f_code.co_name))), None)
    users = [frame for frame in stack if not is_library(frame.f_code.co_filename)]
    outside = [frame for frame in users if frame.f_code.co_name != "__init__"]
    lines = [(f.f_code.co_filename, f.f_lineno) for f in outside or users] or [("", 0)]
    assigned = (ASSIGNMENT.match(linecache.getline(*line)) for line in lines[:2])
    return ConstructionSite(
        "{}:{}".format(*_line_that_builds(users, lines[0])),
        role or next((match[1] for match in assigned if match), None),
        next((_module(frame) for frame in stack if frame.f_code.co_name != "__init__"), ""),
        any(_module(frame) == "transformers.trainer" for frame in stack),
    )


def _line_that_builds(users: list[FrameType], otherwise: tuple[str, int]) -> tuple[str, int]:
    """Return the user's innermost line that is no super().__init__ call. It has the arguments."""
    for frame in users:
        line = frame.f_code.co_filename, frame.f_lineno
        if "__init__(" not in linecache.getline(*line):
            return line
    return otherwise


def frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
