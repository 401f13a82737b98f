"""Everything that relies on the private parts of torch's DataLoader.

Hooks in torch's own classes leave the user's loader, dataset and iterator as they are. A `Tap`
follows the iterators that one measured loader creates. It has a `Maker` run each fetch, in the
workers too, and each batch's `Receipt` comes along on the task's number, so that the batch itself
is never wrapped or copied.
"""

from dlprof.probes.torch_internals.originals import (
    RELIED_ON,
    hook,
    incompatibility,
)
from dlprof.probes.torch_internals.tap import (
    Tap,
    has_thread_workers,
    own_workers,
    route,
    route_subclass,
)

__all__ = [
    "RELIED_ON",
    "Tap",
    "has_thread_workers",
    "hook",
    "incompatibility",
    "own_workers",
    "route",
    "route_subclass",
]
