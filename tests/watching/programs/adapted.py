"""What a script may do with loaders of its own, all of which must work as it does unwatched."""

import inspect
import pickle

import cloudpickle
import torch

import dlprof


class Shards:
    def __init__(self, size):
        self.size, self.position = size, 0

    def next_batch(self):
        self.position += 1
        return torch.zeros(self.size, 5)


train_data, val_data = Shards(8), Shards(2)
for _ in range(3):
    train_data.next_batch()
with torch.no_grad():
    train_data.next_batch()
    val_data.next_batch()
print(cloudpickle.loads(cloudpickle.dumps(train_data)).position)


def decode(index):
    if index == 2:
        raise OSError("corrupt")
    return torch.full((4, 2), index)


class Skipping:
    def __iter__(self):
        return map(decode, range(5))


class Listed:
    def __iter__(self):
        return iter([decode(0), decode(1)])


class Resized:
    def __iter__(self):
        size = 4
        while True:
            size = yield torch.zeros(size, 2)


class Rewinding:
    def __init__(self):
        self.left = 3

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return decode(0)


class Static(Rewinding):
    @staticmethod
    def __iter__():
        return iter("static")


@dlprof.register_adapter
class Own(dlprof.Adapter):
    classes = (Skipping, Listed, Resized, Rewinding)


skipping, listed, resized, rewinding = Skipping(), Listed(), Resized(), Rewinding()
batches = iter(skipping)
for _ in range(6):
    try:
        print(next(batches, None))
    except OSError as error:
        print(error)
batches = iter(listed)
print(next(batches), list(pickle.loads(pickle.dumps(batches))))
batches = iter(resized)
print(len(next(batches)), len(batches.send(8)), inspect.isgenerator(batches), batches.close())
print(len(list(rewinding)))
rewinding.left = 3
print([len(next(rewinding)) for _ in range(3)])
print(cloudpickle.loads(cloudpickle.dumps(rewinding)).left, list(Static()))
