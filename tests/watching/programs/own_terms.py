"""A loader of the script's own with its adapter, and two DataLoaders from one line."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils.data import DataLoader

import dlprof


class Feed:
    def __init__(self, paths, size, threads):
        self.paths, self.size, self.threads = paths, size, threads

    def __iter__(self):
        with ThreadPoolExecutor(self.threads) as pool:
            for start in range(0, len(self.paths), self.size):
                yield {"texts": list(pool.map(read, self.paths[start : start + self.size]))}


@dlprof.register_adapter
class FeedAdapter(dlprof.Adapter):
    classes = (Feed,)

    def settings(self, loader):
        return {"batch_size": loader.size, "num_workers": loader.threads, "workers_are": "threads"}

    def count(self, batch):
        return len(batch["texts"])

    def spelling(self, loader):
        return {"num_workers": "Feed(threads={})"}


def read(path):
    time.sleep(0.002)
    return str(path)


def build(size, shuffle, workers):
    return DataLoader(range(size), 4, shuffle, num_workers=workers)  # both


def run_epoch(batches):
    for _ in batches:
        time.sleep(0.001)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("-j", type=int)
    workers = parser.parse_args().j
    feed = Feed(range(50), 7, 2)
    print(sum(len(batch["texts"]) for batch in feed))
    loaders = [build(size, shuffle, workers) for size, shuffle in ((40, True), (12, False))]
    for _ in range(2):
        run_epoch(loaders[0])
        with torch.no_grad():
            run_epoch(loaders[1])
