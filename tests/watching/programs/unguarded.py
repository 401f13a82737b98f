"""No main guard, a batch sampler of its own, and data that lives inside a `with` block."""

import multiprocessing
import os
import tempfile

from torch.utils.data import DataLoader

multiprocessing.set_start_method("fork", force=True)
assert os.environ["WANDB_MODE"] == "disabled"
with tempfile.TemporaryFile() as file:
    file.write(bytes(range(6)))
    file.flush()
    loader = DataLoader(
        range(6),
        batch_sampler=[[0], [1, 2], [3, 4, 5]],
        collate_fn=lambda ids: [os.pread(file.fileno(), 1, n) for n in ids],
    )
    for _ in loader:
        raise AssertionError("training ran")
