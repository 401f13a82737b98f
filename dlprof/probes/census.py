"""Counts the items of a dataset's containers now and then, to tell which of them grow."""

import gc
import re
from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from time import perf_counter
from typing import Any

from dlprof.probes.holdings import Holding, holdings, made_at
from dlprof.probes.places import frame_at
from dlprof.probes.source import lines_of, matching, methods, only_mention
from dlprof.records import schema

# Each count is twice as far from the start as the one before.
FIRST_S = 0.5
LEAST_GROWTH = 4
CONTAINERS = (list, dict, set, deque)
CACHE = type(lru_cache(len))


class Census:
    def __init__(self) -> None:
        self._began, self._after_s = perf_counter(), FIRST_S
        self._counts: dict[str, int] = {}
        self._lines: dict[str, schema.Frame | None] = {}

    @property
    def is_due(self) -> bool:
        return perf_counter() - self._began > self._after_s

    def take(self, roots: list[Any]) -> Iterator[schema.Clue]:
        self._after_s = 2 * (perf_counter() - self._began)
        before, self._counts = self._counts, {}
        for holding in holdings(roots):
            if (name := holding.name) in self._counts or (count := _items(holding.value)) is None:
                continue
            self._counts[name] = count
            if count >= before.get(name, count) + LEAST_GROWTH:
                if name not in self._lines:
                    self._lines[name] = _filled_at(holding)
                yield _clue("growing", name, str(count), self._lines[name])
        if before and not gc.isenabled():
            if "gc" not in self._lines:
                self._lines["gc"] = only_mention(r"\bgc\.disable\(")
            yield _clue("collector_off", "gc", "", self._lines["gc"])


def _clue(remark: schema.Remark, name: str, detail: str, at: schema.Frame | None) -> schema.Clue:
    return {"kind": "clue", "remark": remark, "name": name, "detail": detail, "frame": at}


def _items(value: Any) -> int | None:
    if type(value) is CACHE:
        return int(value.cache_info().currsize)
    base: Any = next((each for each in CONTAINERS if issubclass(type(value), each)), None)
    return base.__len__(value) if base else None


def _filled_at(holding: Holding) -> schema.Frame | None:
    if type(holding.value) is CACHE:
        if line := made_at(holding.owner, holding.attribute, like=r"None|\.cache\("):
            return line
        code = getattr(holding.value.__wrapped__, "__code__", None)
        return frame_at(code, code.co_firstlineno) if code else None
    adding = r"(\[.*\]\s*=[^=]|(\[.*\])?\.(append|add|extend|update|setdefault|insert)|\s*\+=)"
    pattern = rf"\b{re.escape(holding.attribute)}{adding}"
    own = matching(pattern, lines_of(methods(holding.owner).values())) if holding.owner else []
    later = [line for line in own if line["function"] != "__init__"]
    return later[0] if later else only_mention(pattern)
