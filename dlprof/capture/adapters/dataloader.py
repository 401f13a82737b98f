"""torch's DataLoader and its subclasses."""

from typing import Any

from dlprof.capture.adapters.base import Adapter, LoaderSettings
from dlprof.probes.proxies import original_of
from dlprof.probes.search import fields
from dlprof.probes.torch_internals.internals import has_thread_workers
from dlprof.records import schema


class DataLoader(Adapter):
    classes = ("torch.utils.data.dataloader.DataLoader",)

    def spelling(self, loader: Any) -> dict[str, str] | None:
        return None

    def cannot_tell(self, loader: Any) -> list[schema.Untold]:
        return []

    def data_loader(self, loader: Any) -> Any:
        return loader

    def passes_batches_on(self, loader: Any) -> bool:
        return True

    def known_as(self, loader: Any) -> Any:
        return original_of(super().known_as(loader))


class ThreadedDataLoader(Adapter):
    """One whose workers are threads, as MONAI's and litdata's can be."""

    classes = DataLoader.classes

    def matches(self, loader: Any) -> bool:
        if not super().matches(loader):
            return False
        return has_thread_workers(loader) or bool(loader.num_workers and _is_litdatas(loader))

    def settings(self, loader: Any) -> LoaderSettings:
        return {"workers_are": "threads"}

    def spelling(self, loader: Any) -> dict[str, str]:
        switch = 'backend="process"' if _is_litdatas(loader) else "use_thread_workers=False"
        return {"num_workers": "num_workers={}", "processes": f"{switch} with num_workers={{}}"}

    def data_loader(self, loader: Any) -> Any:
        return loader


def _is_litdatas(loader: Any) -> bool:
    return fields(loader).get("_resolved_backend") == "thread"
