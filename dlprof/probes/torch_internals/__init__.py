"""Everything that relies on the private parts of torch's DataLoader.

A `Tap` steps in where a DataLoader creates its iterator. In the workers it wraps the fetcher in
a `Maker`, and sends each batch's `Receipt` along on the task's number, so that the batch itself
is never wrapped or copied.
"""

from dlprof.probes.torch_internals.originals import RELIED_ON, misfit
from dlprof.probes.torch_internals.tap import Tap, own_workers, route

__all__ = ["RELIED_ON", "Tap", "misfit", "own_workers", "route"]
