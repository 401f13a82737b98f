"""The training of libraries.py, on batches from a function. It takes the same arguments."""

import sys

from libraries import BATCH, collate, load, train


def get_batch(start):
    return collate([load(index) for index in range(start, start + BATCH)])


if __name__ == "__main__":
    train("function", (get_batch(start) for start in range(0, int(sys.argv[2]), BATCH)))
