"""Saves with libraries that open their files in native code, over old files and to new ones."""

import multiprocessing
import os
import sqlite3
import tempfile
from multiprocessing import shared_memory

import h5py
import lmdb
import numpy as np
import pandas as pd
import safetensors.numpy
import torch

values = np.arange(5.0)
os.mkdir("new")
for name in ("c", os.path.abspath("a/c"), "new/file", "d/c"):
    torch.save(torch.from_numpy(values), name)
    assert torch.load(name).tolist() == values.tolist()
    safetensors.numpy.save_file({"values": values}, name)
    assert safetensors.numpy.load_file(name)["values"].tolist() == values.tolist()
    pd.DataFrame({"values": values}).to_parquet(name)
    assert pd.read_parquet(name)["values"].tolist() == values.tolist()
    with h5py.File(name, "w") as file:
        file["values"] = values
    with h5py.File(name, "r") as file:
        assert file["values"][:].tolist() == values.tolist()
    os.truncate(name, 0)
    with sqlite3.connect(name) as database:
        database.execute("create table runs as select 7 as step")
    assert sqlite3.connect(name).execute("select step from runs").fetchall() == [(7,)]
    database.close()
np.memmap("b/a", np.uint8, "r+")[:3] = list(b"THE")
assert np.fromfile("b/a", np.uint8).tobytes().startswith(b"THE user's")
with lmdb.open("a/store") as store, store.begin(write=True) as change:
    change.put(b"key", b"value")
with tempfile.TemporaryFile(dir=".") as unnamed, multiprocessing.get_context("fork").Manager() as m:
    unnamed.write(bytes(m.list([1, 2])))
shared_memory.SharedMemory(create=True, size=8).unlink()
print(sorted(os.listdir()), sorted(os.listdir("new")))
