"""Speeds up sending a batch to the main process.

torch sends each tensor's whole storage, as a shared-memory file of its own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dlprof.fixes.base import Candidate, Fix, FixContext, LoaderHooks, Phase

FOR_MANY = """\
# In collate_fn, join each field, and split it again in the loop:
joined, sizes = torch.cat(tensors), [len(each) for each in tensors]
tensors = joined.split(sizes)"""
FOR_VIEWS = "return view.clone()  # a view takes its whole storage along"


@dataclass(frozen=True)
class OneBuffer(Fix):
    """Sends a batch's small tensors, and its views of large ones, in one buffer."""

    name = "one_buffer"
    phase = Phase.SEND
    waits_for_workers = True
    depends_on = ("dataset", "collate")

    @classmethod
    def candidates(cls, context: FixContext) -> Iterator[Candidate]:
        from dlprof.fixes.handover.packing import is_a_small_part, split_batch

        tensors = split_batch(context.batch).packed
        if any(map(is_a_small_part, tensors)):
            yield Candidate(cls(), "cut views loose from their storage", "dataset", FOR_VIEWS)
        elif len(tensors) > 1:
            title = f"send {len(tensors):,} tensors in one buffer"
            yield Candidate(cls(), title, "collate", FOR_MANY)

    def install(self, loader: Any, fixes: Sequence[Fix]) -> LoaderHooks:
        from dlprof.fixes.handover.packing import Packed

        return LoaderHooks(send=Packed)
