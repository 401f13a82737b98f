"""One adapter for each kind of loader. None imports its library, or torch."""

from typing import Any

from dlprof.capture.adapters.accelerate import Accelerate
from dlprof.capture.adapters.base import Adapter, LoaderSettings
from dlprof.capture.adapters.dataloader import DataLoader, ThreadedDataLoader
from dlprof.capture.adapters.function import Function
from dlprof.capture.adapters.grain import Grain
from dlprof.capture.adapters.huggingface import HuggingFace
from dlprof.capture.adapters.nodes import Nodes
from dlprof.capture.adapters.spdl import Spdl
from dlprof.capture.adapters.webdataset import WebLoader

__all__ = ["ADAPTERS", "OF_LIBRARIES", "Adapter", "LoaderSettings", "adapter_for"]

OF_LIBRARIES = (Accelerate(), WebLoader(), Nodes(), Grain(), HuggingFace(), Spdl())
# The first that matches is used, and users' own are put in front.
ADAPTERS: list[Adapter] = [Function(), *OF_LIBRARIES, ThreadedDataLoader(), DataLoader()]


def adapter_for(loader: Any) -> Adapter:
    return next((adapter for adapter in ADAPTERS if adapter.matches(loader)), Adapter())
