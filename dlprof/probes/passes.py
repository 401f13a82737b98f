"""What a maker knows of the epoch that it is making batches for."""

from typing import Any

from torch.utils.data import IterableDataset

from dlprof.probes.fingerprints import Fingerprinter
from dlprof.probes.proxies import DatasetProxy
from dlprof.probes.sources import layers, locator
from dlprof.probes.transforms import Steps


class Pass:
    """One run through a dataset. It alone holds the user's objects, and goes with its iterator."""

    def __init__(self, dataset: Any, collate: Any) -> None:
        self.dataset, self.collate = dataset, collate
        unproxied = dataset.dataset if type(dataset) is DatasetProxy else dataset
        self.is_stream = isinstance(unproxied, IterableDataset)
        self.locate = None if self.is_stream else locator(dataset)  # which asks for the length
        self.batches = self.streamed = 0
        self.steps: Steps | None = None
        self.fingerprinter: Fingerprinter | None = None
        self.nth = 0

    @property
    def roots(self) -> list[Any]:
        """Where a search of the user's objects starts."""
        return [self.dataset, self.collate]

    @property
    def own_dataset(self) -> Any:
        """Inside torch's wrappers."""
        inner = layers(self.dataset)
        own = (each for each in inner if not type(each).__module__.startswith("torch."))
        return next(own, self.dataset)
