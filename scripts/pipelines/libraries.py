"""The same training on each library's loader, with its own timer and a planted slow function.

`python libraries.py FOLDER SAMPLES NAME...` prints a line of JSON for each. `plant` costs 2 ms a
sample: asleep, or in Python code with SPIN=1. DAMAGED=N changes sample N.
"""

import hashlib
import io
import json
import os
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import torch

BATCH, STEP_S, COST_S = 16, 0.004, 0.002


def plant(value):
    if os.environ.get("SPIN"):
        sum(number * number for number in range(50_000))
    else:
        time.sleep(COST_S)  # the slow line
    return value


def features(index):
    is_damaged = os.environ.get("DAMAGED") == str(index)
    return np.full(8, index + is_damaged / 2, np.float32)


def load(index):
    return {"x": plant(features(index)), "y": index}


def load_row(row):
    return load(int(row["y"]))


def collate(samples):
    return torch.utils.data.default_collate(samples)


class Rows(torch.utils.data.Dataset):
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return self.samples

    def __getitem__(self, index):
        return load(int(index))


def stateful(folder, samples):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(Rows(samples), BATCH, shuffle=True, num_workers=1)


def streaming_dataset(folder, samples):
    import litdata
    from litdata.streaming.cache import Cache

    if not (chunks := folder / f"chunks-{samples}").exists():
        cache = Cache(str(chunks), chunk_size=BATCH * 4)
        for index in range(samples):
            cache[index] = {"y": index}
        cache.done()
        cache.merge()
    return litdata.StreamingDataset(str(chunks), transform=load_row)


def lit(folder, samples):
    from litdata import StreamingDataLoader

    return StreamingDataLoader(streaming_dataset(folder, samples), batch_size=BATCH, num_workers=1)


def lit_threads(folder, samples):
    from litdata import StreamingDataLoader

    dataset = streaming_dataset(folder, samples)
    return StreamingDataLoader(dataset, batch_size=BATCH, num_workers=1, backend="thread")


def node_chain(samples, **options):
    from torchdata import nodes

    source = nodes.IterableWrapper(range(samples))
    mapped = nodes.ParallelMapper(source, load, **options)
    return nodes.Mapper(nodes.Batcher(mapped, BATCH, drop_last=False), collate)


def nodes(folder, samples):
    from torchdata.nodes import Loader

    return Loader(node_chain(samples, num_workers=2))


def nodes_bare(folder, samples):
    return node_chain(samples, num_workers=0)


def nodes_processes(folder, samples):
    from torchdata.nodes import Loader

    return Loader(node_chain(samples, num_workers=2, method="process"))


def grain(folder, samples):
    import grain

    options = grain.ReadOptions(num_threads=2, prefetch_buffer_size=32)
    return grain.MapDataset.range(samples).map(load).to_iter_dataset(options).batch(BATCH)


def grain_processes(folder, samples):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    return grain.DataLoader(
        data_source=Rows(samples),
        sampler=grain.samplers.IndexSampler(samples, grain.sharding.NoSharding(), num_epochs=1),
        operations=[grain.transforms.Batch(BATCH)],
        worker_count=1,
        read_options=grain.ReadOptions(num_threads=0),
    )


def stream(samples):
    import datasets

    return datasets.Dataset.from_dict({"y": range(samples)}).to_iterable_dataset().map(load_row)


def hf_iter(folder, samples):
    rows = stream(samples)
    return rows.iter(BATCH)


def hf_stream(folder, samples):
    """As Trainer builds it. Shuffling reads the rows in a thread, and there is only one shard."""
    from accelerate import Accelerator

    rows = stream(samples).shuffle(seed=0, buffer_size=BATCH)
    return Accelerator(cpu=True).prepare(torch.utils.data.DataLoader(rows, BATCH, num_workers=2))


def from_tar(sample):
    row = load(sample["cls"])
    return row["x"], row["y"]


def rebatched(folder, samples):
    import webdataset

    with tarfile.open(shard := str(folder / f"{samples}.tar"), "w") as archive:
        for index in range(samples):
            member = tarfile.TarInfo(f"{index}.cls")
            member.size = len(label := b"%d" % index)
            archive.addfile(member, io.BytesIO(label))
    rows = webdataset.WebDataset(shard, shardshuffle=False).decode().map(from_tar)
    loader = webdataset.WebLoader(rows.batched(6), batch_size=None, num_workers=1)
    return loader.unbatched().batched(BATCH).map(lambda pair: {"x": pair[0], "y": pair[1]})


def monai_threads(folder, samples):
    from monai.data import ThreadDataLoader

    return ThreadDataLoader(Rows(samples), batch_size=BATCH, num_workers=2, use_thread_workers=True)


def spdl(folder, samples):
    from spdl.pipeline import PipelineBuilder

    builder = PipelineBuilder().add_source(range(samples))
    builder.pipe(load, concurrency=2, output_order="input").aggregate(BATCH).pipe(collate)
    return builder.add_sink(2).build(num_threads=3)


def train(name, loader):
    digest, samples, waits, moments = hashlib.sha256(), 0, [], []
    batches = iter(loader)
    while True:
        asked = time.perf_counter()
        if (fetched := next(batches, None)) is None:
            break
        waits.append(time.perf_counter() - asked)
        moments.append(asked)
        batch = fetched  # freeing the last one gives up the GIL, which is no part of next()
        digest.update(np.asarray(batch["x"]).tobytes() + np.asarray(batch["y"]).tobytes())
        samples += len(batch["y"])
        time.sleep(STEP_S)
    settled = len(waits) // 10
    share = sum(waits[settled:-1]) / (moments[-1] - moments[settled])
    outcome = {"name": name, "samples": samples, "digest": digest.hexdigest(), "wait_share": share}
    print(json.dumps(outcome), flush=True)


LOADERS = {
    build.__name__: build
    for build in (
        *(stateful, lit, lit_threads, nodes, nodes_bare, nodes_processes, grain, grain_processes),
        *(hf_iter, hf_stream, rebatched, spdl, monai_threads),
    )
}

if __name__ == "__main__":
    for chosen in sys.argv[3:] or LOADERS:
        torch.manual_seed(0)
        train(chosen, LOADERS[chosen](Path(sys.argv[1]), int(sys.argv[2])))
