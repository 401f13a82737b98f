"""Finds what the main process has changed in a dataset since persistent workers took a copy."""

import dis
import re
from collections.abc import Iterator, Sequence
from functools import cache
from types import CodeType
from typing import Any

import numpy as np

from dlprof.instrument.core.source import assignments, find_unique_line, lines_of, methods
from dlprof.instrument.objects.digests import digest
from dlprof.instrument.objects.holdings import ENTRY_METHODS
from dlprof.instrument.objects.walk import fields, is_a, reachable
from dlprof.records import schema
from dlprof.system.code_owners import is_installed

FILLED = re.compile(r"\.(\w+)(?:\[.*\]\s*[-+*/]?=[^=]|\.(?:append|extend|insert|pop|clear)\()")
SCALARS = (bool, int, float, str, type(None))

Setting = tuple[int, type, str]  # an object's id, its class and an attribute


class ForkedState:
    """Checksums of the attributes that workers copied. It keeps none of the user's objects."""

    def __init__(self, roots: list[Any], samplers: Sequence[Any] = ()) -> None:
        """Take the snapshot. Leave out `samplers`, which run in the main process."""
        ignored = {id(each) for each in samplers if each is not roots[0]}
        self._before = {key: value for key, value in _settings(roots) if key[0] not in ignored}

    def changes(self, roots: list[Any]) -> Iterator[schema.Clue]:
        for setting, (checksum, text) in _settings(roots):
            _, owner, attribute = setting
            old_checksum, old_text = self._before.get(setting, (checksum, text))
            if checksum != old_checksum and attribute in _only_read_in_workers(owner):
                later = [a for a in assignments(owner, attribute) if a["function"] != "__init__"]
                outside = rf"(?<!self)\.{attribute}\s*[-+*]?=[^=]|shuffle\(\w+\.{attribute}\)"
                yield {
                    "kind": "clue",
                    "remark": "stale",
                    "name": f"{owner.__name__}.{attribute}",
                    "detail": f"from {old_text} to {text}" if text and old_text else "",
                    "frame": later[0] if later else find_unique_line(outside),
                }


def _settings(roots: list[Any]) -> Iterator[tuple[Setting, tuple[int, str]]]:
    """Yield each plain attribute near the roots with its checksum and, for a number, its text.

    Tensors and array views are skipped, since the workers may share their memory.
    """
    for holder, _ in reachable(roots):
        kind = type(holder)
        if is_a(holder, "Sampler") and not is_a(holder, "Dataset") and is_installed(kind):
            continue  # another loader's
        for attribute, value in list(fields(holder).items()):
            if is_installed(kind) and "epoch" not in str(attribute):
                continue
            is_own_array = type(value) is np.ndarray and value.flags.owndata
            is_plain_list = type(value) in (list, tuple) and value and type(value[0]) in SCALARS
            is_copied = type(value) in SCALARS or is_own_array or is_plain_list
            if is_copied and (checksum := digest(value).checksum) is not None:
                text = repr(value) if type(value) in (bool, int, float) else ""
                yield (id(holder), kind, attribute), (checksum, text)


@cache
def _only_read_in_workers(kind: type) -> set[str]:
    """Return the attributes that the class reads, but never writes, while it makes a sample."""
    own, read, written = methods(kind), set[str](), set[str]()
    pending = [own.pop(name) for name in ENTRY_METHODS if name in own]
    while pending:
        code = pending.pop()
        pending += [each for each in code.co_consts if type(each) is CodeType]
        pending += [own.pop(name) for name in code.co_names if name in own]
        written.update(name for line in lines_of([code]) for name in FILLED.findall(line["source"]))
        for instruction in dis.get_instructions(code):
            if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                read.add(instruction.argval)
            elif instruction.opname == "STORE_ATTR":
                written.add(instruction.argval)
    return read - written
