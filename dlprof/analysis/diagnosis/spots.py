"""Follows the call paths to the line that the user should change."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

from dlprof import units
from dlprof.analysis.views import View
from dlprof.records import group, schema
from dlprof.system.code_owners import is_library

# The search goes on into a helper while one line there has this much of the whole, or of the call.
MOST, NEARLY_ALL = 0.5, 0.8
# A line that runs this many times for each run of its function's call is in a loop.
LOOPING = 4
ENTRY_METHODS = ("__getitem__", "__getitems__", "__iter__", "__next__")

Lines = tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Spot:
    """A line to point the user to. `path` goes through `line`, down to where the time is spent."""

    line: schema.Frame
    path: Sequence[schema.Frame] = ()
    share: float = 0.0
    runs: float | None = None  # how often the line runs for each sample
    inside: str | None = None
    is_loop: bool = False

    @property
    def location(self) -> str:
        return f"{units.short_path(self.line['file'])}:{self.line['line']}"

    @property
    def place(self) -> str:
        function = self.line["function"]
        return f"{self.location} in {function}" if function else self.location

    @property
    def is_users(self) -> bool:
        return not is_library(self.line["file"])

    @property
    def words(self) -> str:
        """Return the source and callees of the line and of its path's end, to match against."""
        said = (f"{each['source']} {each['calls'] or ''}" for each in (self.line, *self.path[-1:]))
        return " ".join([*said, self.inside or ""])


def place(line: schema.Frame) -> str:
    return Spot(line).place


def spot_at(frame: schema.Frame | None) -> Spot | None:
    return Spot(frame) if frame else None


def outer_caller(spot: Spot | None) -> Spot | None:
    """Move `spot` up out of plain functions. They only read what their caller asks for."""
    if spot is None or spot.line not in spot.path:
        return spot
    depth = list(spot.path).index(spot.line)
    while depth and _is_plain(spot.path[depth], spot.path[depth - 1]["calls"] or ""):
        depth -= 1
    return replace(spot, line=spot.path[depth])


def _is_plain(frame: schema.Frame, name: str) -> bool:
    """Return whether `name`, the frame's qualified name, is of a module-level function."""
    module = PurePath(frame["file"]).stem
    return name.endswith((f"{module}.{frame['function']}", f"__main__.{frame['function']}"))


def where_built(view: View) -> Spot | None:
    """Return the line where a watched script builds its loader, or None."""
    file, _, line = view.loader.get("built_at", "").rpartition(":")
    return (
        spot_at({"file": file, "line": int(line), "function": "", "source": "", "calls": None})
        if file
        else None
    )


def lines_of(frames: Sequence[schema.Frame]) -> Lines:
    return tuple((frame["file"], frame["line"]) for frame in frames)


class Paths:
    """The sampled call paths of one kind of work. If a run has none, each hot line is a path."""

    def __init__(self, view: View, work: schema.Work = "making") -> None:
        self.all = [each for each in view.select(schema.CallPath) if each["work"] == work]
        self._traced = view.select(schema.TracedLine) if work == "making" else []
        if work == "making" and not self.all:
            self.all = list(map(_path_of, view.select(schema.HotLine)))

    def costliest(self, is_wanted: Callable[[schema.CallPath], object] = bool) -> Spot | None:
        """Return the costliest line of the wanted paths. The search stops at the call of a helper
        that has other callers, since such a helper is not itself the mistake."""
        paths = list(filter(is_wanted, self.all))
        if not paths:
            return None
        spot, below, depth = self._top(paths, 0), paths, 0
        while True:
            below = _through(below, spot.path[: depth + 1])
            depth += 1
            if not (deeper := [each for each in below if len(each["frames"]) > depth]):
                break
            inner = self._top(deeper, depth)
            is_most = inner.share >= min(MOST, NEARLY_ALL * spot.share)
            is_wrapper = inner.line["function"] in ENTRY_METHODS
            if not (is_wrapper or (is_most and not self._has_other_callers(inner, depth))):
                break
            spot = inner
        common = self._commonest_leaf(paths)
        return common if NEARLY_ALL * common.share > spot.share else spot

    def of(self, traced: schema.TracedLine) -> Spot:
        """Return the spot of a traced line, with the time that was sampled there."""
        frames, call = traced["frames"], traced["call"]
        own = _through(self.all, frames)
        own = [each for each in own if call in (None, each["frames"][len(frames) - 1]["calls"])]
        if not own:
            return Spot(frames[-1], frames, runs=traced["runs"])
        return replace(self._spot(own, len(frames) - 1), runs=traced["runs"])

    def at_end(self, paths: list[schema.CallPath]) -> Spot:
        """Return the spot of paths that end on the same line."""
        spot = self._spot(paths, len(paths[0]["frames"]) - 1)
        calls = max(1.0, self._runs(spot.path[:-1]) or 0.0)
        return replace(spot, is_loop=(spot.runs or 0) >= LOOPING * calls)

    def _top(self, paths: list[schema.CallPath], depth: int) -> Spot:
        """Return the costliest line at `depth`. The lines of a loop count together."""
        by_line = group(paths, lambda each: lines_of(each["frames"])[depth]).values()
        spots = [self._spot(own, depth) for own in by_line]
        top = max(spots, key=lambda each: each.share)
        calls = max(1.0, self._runs(top.path[:depth]) or 0.0)
        looping = [each for each in spots if (each.runs or 0) >= LOOPING * calls]
        for loop in group(looping, lambda each: each.line["function"]).values():
            if (
                len(loop) > 1
                and NEARLY_ALL * (share := sum(each.share for each in loop)) > top.share
            ):
                top = replace(max(loop, key=lambda each: each.share), share=share)
        return top

    def _commonest_leaf(self, paths: list[schema.CallPath]) -> Spot:
        by_leaf = group(paths, lambda each: lines_of(each["frames"])[-1]).values()
        own = max(by_leaf, key=_share)
        return self._spot(own, len(max(own, key=lambda each: each["share"])["frames"]) - 1)

    def _spot(self, paths: list[schema.CallPath], depth: int) -> Spot:
        costliest = max(paths, key=lambda each: each["share"])
        frames = costliest["frames"]
        runs = self._runs(frames[: depth + 1])
        return Spot(frames[depth], frames, _share(paths), runs, costliest["inside"])

    def _runs(self, frames: Sequence[schema.Frame]) -> float | None:
        own = (each for each in self._traced if lines_of(each["frames"]) == lines_of(frames))
        return next((each["runs"] for each in own if each["call"] is None), None)

    def _has_other_callers(self, spot: Spot, depth: int) -> bool:
        """Return whether other, cheaper lines also call the spot's function. A caller's source must
        name it, since a thread can move on while its stack is read."""
        name = spot.line["function"]
        helper = spot.line["file"], name, spot.path[depth - 1]["calls"]
        callers = {
            (caller["file"], caller["line"])
            for path in self.all
            for caller, called in zip(path["frames"], path["frames"][1:], strict=False)
            if (called["file"], called["function"], caller["calls"]) == helper
            and name in caller["source"]
        }
        return len(callers) > 1


def ends_in_match(pattern: re.Pattern[str]) -> Callable[[schema.CallPath], object]:
    """Return a filter for the call paths whose last line matches `pattern`."""
    return lambda path: pattern.search(
        Spot(path["frames"][-1], inside=path["inside"]).words + path["frames"][-1]["function"]
    )


def _through(paths: list[schema.CallPath], frames: Sequence[schema.Frame]) -> list[schema.CallPath]:
    return [each for each in paths if lines_of(each["frames"][: len(frames)]) == lines_of(frames)]


def _share(paths: list[schema.CallPath]) -> float:
    return sum(each["share"] for each in paths)


def frame_of(line: schema.Line) -> schema.Frame:
    return schema.Frame(
        file=line["file"],
        line=line["line"],
        function=line["function"],
        source=line["source"],
        calls=line["calls"],
    )


def _path_of(line: schema.HotLine) -> schema.CallPath:
    return {
        "kind": "call_path",
        "work": "making",
        "frames": [frame_of(line)],
        "inside": None,
        "share": line["share"],
        "sampled_s": line["sampled_s"],
    }
