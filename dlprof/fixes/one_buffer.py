"""A batch's small tensors, and its views of large ones, cross to the main process in one buffer.

torch sends each tensor's whole storage, as a shared-memory file of its own.
"""

from dataclasses import dataclass
from typing import Any

from dlprof.fixes.base import Fix, Specimen, Suggestion

FOR_MANY = """\
# In collate_fn, join each field, and split it again in the loop:
joined, sizes = torch.cat(tensors), [len(each) for each in tensors]
tensors = joined.split(sizes)"""
FOR_VIEWS = "return view.clone()  # a view takes its whole storage along"


@dataclass(frozen=True)
class OneBuffer(Fix):
    name = "one_buffer"
    depends_on = ("dataset", "collate")

    @classmethod
    def suggest(cls, specimen: Specimen) -> Suggestion | None:
        from dlprof.fixes.runtime.packing import is_a_small_part, taken_apart

        tensors = taken_apart(specimen.batch).packed
        if any(map(is_a_small_part, tensors)):
            return Suggestion(cls(), "cut views loose from their storage", "dataset", FOR_VIEWS)
        if len(tensors) > 1:
            title = f"send {len(tensors):,} tensors in one buffer"
            return Suggestion(cls(), title, "collate", FOR_MANY)
        return None

    def sending(self, batch: Any) -> Any:
        from dlprof.fixes.runtime.packing import Packed

        return Packed(batch)
