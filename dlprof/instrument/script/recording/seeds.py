"""Gives the global generators the plan's seed. A script's own seeds come later, and so win."""

import os
import zlib
from importlib import import_module

from dlprof.instrument.script.recording import plan


def seed_for(*place: object) -> int:
    return zlib.crc32(repr((plan().seed, *place)).encode())


def attach(module: str) -> None:
    """Seed `module`, just after its import. Each rank gets its own seed, as unseeded ones would."""
    seed = seed_for(os.environ.get("RANK", "0"))
    if module == "torch":
        import_module(module).manual_seed(seed)
    else:
        import_module(module).seed(seed)
