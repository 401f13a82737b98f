"""The only package that names private parts of torch's DataLoader.

`hooks.py` has the hooks that everything else subscribes to, and `internals.py` reads and sets
private state. The other modules put the probes into a loader's workers: each batch's `BatchInfo`
travels on the number of its task, so the batch itself is never wrapped or copied.
"""
