"""Workers keep the memory that they free, for the next sample.

glibc gives large blocks back to the kernel at once, and each page then faults again.
"""

import ctypes
import mmap
import platform
import resource
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dlprof.fixes.base import Candidate, Fix, FixContext, LoaderHooks

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
KEPT_BYTES, LARGEST_BLOCK = 256 << 20, 32 << 20  # glibc allows no larger one
# It is worth a try if a few samples fault in this much.
FAULTED_BYTES = 16 << 20
MALLOC_BY_HAND = f"""\
# Start the script with these in its environment:
MALLOC_TRIM_THRESHOLD_={KEPT_BYTES} MALLOC_MMAP_THRESHOLD_={LARGEST_BLOCK}"""


@dataclass(frozen=True)
class ReuseMemory(Fix):
    name = "reuse_memory"
    depends_on = ()

    @classmethod
    def candidates(cls, context: FixContext) -> Iterator[Candidate]:
        if context.read:
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            context.read()
            faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
            if faults * mmap.PAGESIZE >= FAULTED_BYTES:
                yield Candidate(cls(), "reuse freed memory in workers", "loader", MALLOC_BY_HAND)

    def refusal(self, loader: Any) -> str | None:
        return super().refusal(loader) if platform.libc_ver()[0] == "glibc" else "it needs glibc"

    def install(self, loader: Any, fixes: Sequence[Fix]) -> LoaderHooks:
        return LoaderHooks(start_worker=_keep_freed_memory)


def _keep_freed_memory(_dataset: Any) -> None:
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, KEPT_BYTES)
    libc.mallopt(M_MMAP_THRESHOLD, LARGEST_BLOCK)
