"""Images leave the workers as bytes, and get their trailing ToTensor and Normalize as a batch."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

from dlprof.config.options import Rule
from dlprof.fixes.base import Candidate, Fix, FixContext, LoaderHooks, Phase

FOR_BYTES = """\
# End the transforms with PILToTensor(), in place of {}. In the loop:
images = images.to(device).float().div(255)  # and then normalize(images), if you had that"""
Device = Annotated[
    Any,
    Rule("a device such as cuda", lambda v: bool(re.fullmatch("cuda|xpu|mps|cpu|meta", str(v)))),
]


@dataclass(frozen=True)
class Uint8Images(Fix):
    name = "uint8_images"
    phase = Phase.SEND
    depends_on = (*Fix.depends_on, "libraries")
    needs_indices = True
    defers_images = True

    device: Device = None  # where the images are to arrive

    @classmethod
    def candidates(cls, context: FixContext) -> Iterator[Candidate]:
        from dlprof.fixes.runtime import pending
        from dlprof.fixes.runtime.packing import taken_apart

        if not context.read:
            return
        with pending.deferring():
            tensors = taken_apart(context.collate(context.read())).tensors
        if (waiting := next(filter(pending.is_waiting, tensors), None)) is not None:
            by_hand = FOR_BYTES.format(" and ".join(waiting.table.steps))
            fix = cls(context.profile["device"])
            yield Candidate(fix, "send images as uint8", "normalising", by_hand)

    def settings(self) -> dict[str, Any]:
        return {"pin_memory": False} if self.device else {}  # torch would pin what has arrived

    def install(self, loader: Any, fixes: Sequence[Fix]) -> LoaderHooks:
        import torch

        from dlprof.fixes.runtime.arrival import Arrival
        from dlprof.fixes.runtime.pending import read_deferring

        device = _models_gpu() if self.device == "cuda" else self.device
        arrival = Arrival(device, loader.pin_memory and torch.cuda.is_available())
        return LoaderHooks(read=partial(read_deferring, arrival))

    def without_gpu(self, stand_in: str) -> Fix:
        return replace(self, device=stand_in) if self.device else self


def _models_gpu() -> str:
    """Return the GPU on which this process holds the most, which need not be the current one."""
    import torch

    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    held = {f"cuda:{each}": torch.cuda.memory_allocated(each) for each in gpus}
    return max(held, key=held.__getitem__) if any(held.values()) else "cuda"
