"""Hooks and probes torch's DataLoader. No other package uses its private parts.

`hooks.py` has the hooks that everything else subscribes to, and `internals.py` and `iterators.py`
use private state. The other modules put the probes into a loader's workers: each `BatchInfo`
travels on the number of its batch's task, so the batch itself is never wrapped or copied.
"""
