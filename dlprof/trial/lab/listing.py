"""The loaders that a borrowed script has, and the lines that its user would change."""

from typing import Any

from dlprof.datasets import script
from dlprof.fixes.fixed_loader import why_not_fixable
from dlprof.fixes.state.fingerprint import PipelineWalker
from dlprof.instrument.core.guard import quietly
from dlprof.instrument.loaders.adapters import adapter_for
from dlprof.instrument.loaders.describe import dataset_entry_point, harmless_length
from dlprof.instrument.objects.walk import reachable
from dlprof.instrument.script import naming, origins
from dlprof.system.code_owners import is_library
from dlprof.wire import lab


def loaders() -> dict[str, Any]:
    """The training loader first, and then those for evaluation that have been built."""
    found: dict[str, Any] = {}
    others = ((naming.suggested_name(each), each) for each in origins.live_dataloaders())
    named = [*script.borrowed_loaders.items(), *others]
    for nth, (name, loader) in enumerate(named):
        inner = adapter_for(loader).data_loader(loader)
        inner = loader if inner is None else inner  # `or` would ask a stream for its length
        is_wanted = nth < len(script.borrowed_loaders) or naming.NOT_TRAINING.search(name)
        is_new = all(inner.dataset is not each.dataset for each in found.values())
        if is_wanted and is_new:
            found.setdefault(name, inner)
    return found


def described(name: str, loader: Any) -> lab.ListedLoader:
    is_sized = harmless_length(loader.dataset) is not None
    return {
        "name": name,
        "obstacle": why_not_fixable(loader),
        "fingerprint": PipelineWalker(loader).fingerprint(),
        "num_workers": loader.num_workers,
        "prefetch_factor": loader.prefetch_factor,
        "is_persistent": loader.persistent_workers,
        "batches": quietly(len, loader) if is_sized else None,
        "places": _places(loader),
    }


def _places(loader: Any) -> dict[str, str]:
    built, entry = origins.place_of(loader), dataset_entry_point(loader.dataset)
    dataset = f"{entry['file']}:{entry['line']}" if entry else None
    steps = [
        (type(each).__name__, origin.place)
        for each, _ in reachable([loader.dataset, loader.collate_fn])
        if (origin := origins.origin_of(each))
    ]
    resizing = next((place for name, place in steps if "Resize" in name), None)
    normalising = next((place for name, place in steps if name in ("Normalize", "ToDtype")), None)
    code = getattr(loader.collate_fn, "__code__", None)
    is_users = code and not is_library(code.co_filename)
    places = {
        "loader": built,
        "dataset": dataset or built,
        "collate": f"{code.co_filename}:{code.co_firstlineno}" if code and is_users else built,
        "decoding": dataset or resizing or built,
        "resizing": resizing or dataset or built,
        "normalising": normalising or dataset or built,
    }
    return {about: place for about, place in places.items() if not place.startswith(":")}
