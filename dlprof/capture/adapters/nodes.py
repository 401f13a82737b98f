"""torchdata.nodes: a chain of nodes, with or without a Loader around it."""

from collections.abc import Iterator
from typing import Any

from dlprof.capture.adapters.base import Adapter, LoaderSettings, batches_of
from dlprof.probes.search import fields, is_a


class Nodes(Adapter):
    classes = ("torchdata.nodes.loader.Loader", "torchdata.nodes.base_node.BaseNode")
    batch_methods = ("__next__",)
    thread_names = ("_apply_udf", "_populate_queue")

    def settings(self, loader: Any) -> LoaderSettings:
        size, ahead = None, 0
        for node in _nodes_of(loader):
            own = fields(node)
            ahead += batches_of(own.get("prefetch_factor") or 2 * own.get("num_workers", 0), size)
            if size is None and is_a(node, "Batcher"):
                size = own["batch_size"]
        mapper = fields(_widest_mapper(loader))
        return {
            "batch_size": size,
            "num_workers": mapper.get("num_workers", 0),
            "workers_are": "processes" if mapper.get("method") == "process" else "threads",
            "batches_ahead": ahead,
            "in_order": mapper.get("in_order", True),
        }

    def spelling(self, loader: Any) -> dict[str, str]:
        return {
            "num_workers": "ParallelMapper(num_workers={})",
            "processes": 'ParallelMapper(method="process", num_workers={})',
        }

    def configured_by(self, loader: Any) -> Any:
        mapper = _widest_mapper(loader)
        return loader if mapper is None else mapper


def _nodes_of(loader: Any) -> Iterator[Any]:
    """From the last node to the first."""
    node = fields(loader).get("root", loader)
    while is_a(node, "BaseNode"):
        yield node
        own = fields(node)
        node = own.get("source")
        if own.get("prebatch"):  # its Batcher is undone again
            node = fields(node).get("source")


def _widest_mapper(loader: Any) -> Any:
    mappers = (node for node in _nodes_of(loader) if fields(node).get("num_workers"))
    return max(mappers, key=lambda node: fields(node)["num_workers"], default=None)
