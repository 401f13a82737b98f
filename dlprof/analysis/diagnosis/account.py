"""Divides the time to make a batch into a few parts, each at lines of the user's code."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import PurePath

from dlprof.analysis.diagnosis.spots import ENTRY_METHODS, Lines, Paths, Spot, lines_of, where_built
from dlprof.analysis.views import View
from dlprof.records import group, schema
from dlprof.system.code_owners import is_library

# A part that takes this share of a sample is worth a finding.
NOTABLE = 0.2
# Cheaper lines join no neighbour, or they would chain a whole function together.
JOINING, LINES_APART = 0.025, 2
# A helper counts as one part, unless a part of it is this much of it, or it is this much of all.
NEARLY_ALL = 0.7
# Sampled and timed shares differ by up to this factor.
MOST_SCALED = 1.25
# The calls that fetch and decode data. Parsing text is not among them, as it can be done ahead.
READER = re.compile(
    r"(^|\.)(imread|imdecode|read(_image|_video|_bytes|into)?|decode(_\w+)?|load|open|fromfile"
    r"|get_batch|get_frames?_\w+|VideoReader\.__init__|default_collate)$"
    r"|^(gzip|zlib|tarfile|socket|ssl|http)\.|PIL\.ImageFile"
)
PARSER = re.compile(r"\b(json|yaml|pickle|xml|csv|toml\w*)\b|loadtxt|genfromtxt|read_csv|read_json")
READING_STAGE = re.compile(r"load|read|decod|open|seek|collate", re.IGNORECASE)
RANDOM_STAGE = re.compile(r"Rand|OneOf|SomeOf")  # as MONAI names them, and no other library
ASSIGNED = re.compile(r"([\w., ]+?)(?:\[.*\])?\s*[-+*/|&]?=(?!=)")


@dataclass(frozen=True)
class Part:
    """Lines or stages that belong together, with their share of the time to make a batch."""

    share: float
    spot: Spot | None  # the user's line, or failing that a library's
    paths: Sequence[schema.CallPath] = ()
    lines: Sequence[schema.Frame] = ()  # the costliest first
    name: str | None = None  # of its stages, or of its function in a library
    is_needed: bool = False  # it reads, decodes or stacks the data
    is_deterministic: bool = False  # it is all that a pipeline does before its first random step

    @property
    def is_collating(self) -> bool:
        first = (each["frames"][0] for each in self.paths)
        outermost = {f"{PurePath(each['file']).stem} {each['function']}" for each in first}
        return self.name == "collate" or any("collat" in each.lower() for each in outermost)

    @property
    def is_in_the_dataset(self) -> bool:
        frames = (frame for path in self.paths for frame in path["frames"])
        return any(each["function"] in ENTRY_METHODS for each in frames)

    def runs_through(self, line: schema.Frame) -> bool:
        return lines_of([line])[0] in lines_of(self.lines) + _callers(self)


def account(view: View, paths: Paths) -> list[Part]:
    """Return the parts of a sample and of its collating, the costliest first."""
    transforms = {e["name"]: e for e in view.select(schema.Clue) if e["remark"] == "transform"}
    packages = tuple(f"{each['detail']}." for each in transforms.values())
    stages = _transform_stages(view, transforms)
    inside = [each for each in paths.all if stages and _is_in_a_transform(each, packages)]
    parts = _divide([each for each in paths.all if each not in inside], 0, paths)
    parts = [_at_users_line(view, _of_all_callers(each)) for each in _by_line(parts)]
    parts = [part for each in _by_line(parts) for part in _merged(each)]
    if inside:
        parts += _of_transforms(view, stages, transforms, _at_users_line(view, _whole(inside, 0)))
    if not paths.all:
        parts = [
            Part(each["share"], None, name=each["name"], is_needed=_reads(each["name"]))
            for each in view.select(schema.Stage)
            if each["name"] != "other"
        ]
    return sorted(parts, key=lambda each: -each.share)


def _by_line(parts: list[Part]) -> Iterable[list[Part]]:
    return group(parts, lambda each: (lines_of(each.lines[:1]), each.name, each.is_needed)).values()


def _divide(own: list[schema.CallPath], depth: int, paths: Paths) -> list[Part]:
    """Return the parts of the paths that reach `depth` through the same lines."""
    leaves: list[Part] = []
    helpers: list[Part] = []
    for through in group(own, lambda each: lines_of(each["frames"])[depth]).values():
        ending = [each for each in through if len(each["frames"]) == depth + 1]
        leaves += (_leaf(each, paths) for each in group(ending, _is_needed).values())
        if deeper := [each for each in through if len(each["frames"]) > depth + 1]:
            helpers += _of_helper(deeper, depth, paths)
    return [*_joined(leaves), *helpers]


def _of_helper(own: list[schema.CallPath], depth: int, paths: Paths) -> list[Part]:
    """Return the parts of one call. It is a single part if its cost is spread thinly over it."""
    inner, share = _divide(own, depth + 1, paths), sum(each["share"] for each in own)
    needed = [each for each in inner if each.is_needed]
    rest = sorted((each for each in inner if not each.is_needed), key=lambda each: -each.share)
    is_a_wrapper = own[0]["frames"][depth + 1]["function"] in ENTRY_METHODS
    if len(rest) < 2 or is_a_wrapper or rest[0].share >= min(NOTABLE, NEARLY_ALL * share):
        return [*_merged(needed), *rest]
    return [*_merged(needed), *_merged(rest)]


def _of_all_callers(parts: list[Part]) -> Part:
    """Merge the calls of one helper. If it is slow for only one of them, point to that call."""
    (whole,), most = _merged(parts), max(each.share for each in parts)
    spot = whole.spot
    if len(parts) == 1 or most < NEARLY_ALL * whole.share or not (spot and len(spot.path) > 1):
        return whole
    others = {each for part in parts if part.share < most for each in _callers(part)}
    caller = next((e for e in reversed(spot.path) if lines_of([e])[0] not in others), spot.line)
    return replace(whole, spot=replace(spot, line=caller), lines=[caller, *whole.lines])


def _callers(part: Part) -> Lines:
    return lines_of([frame for path in part.paths for frame in path["frames"]])


def _leaf(own: list[schema.CallPath], paths: Paths) -> Part:
    spot = paths.at_end(own)
    return Part(spot.share, spot, own, [spot.line], is_needed=_is_needed(own[0]))


def _whole(own: list[schema.CallPath], depth: int) -> Part:
    frames = max(own, key=lambda each: each["share"])["frames"]
    return Part(sum(each["share"] for each in own), Spot(frames[depth], frames), own, frames[-1:])


def _is_needed(path: schema.CallPath) -> bool:
    last = path["frames"][-1]
    names = [last["calls"] or "", path["inside"] or ""]
    names += [last["function"]] * is_library(last["file"])
    return any(map(READER.search, names)) and not any(map(PARSER.search, names))


def _joined(leaves: list[Part]) -> list[Part]:
    """Merge the lines of one function that belong together."""
    groups: list[list[Part]] = []
    for leaf in sorted(leaves, key=lambda each: each.lines[0]["line"]):
        own = next((g for g in groups if any(_belong_together(each, leaf) for each in g)), None)
        if own:
            own.append(leaf)
        else:
            groups.append([leaf])
    return [part for each in groups for part in _merged(each)]


def _belong_together(earlier: Part, later: Part) -> bool:
    """Return whether two lines make the same call, are in one loop, or build one value."""
    (a,), (b,) = earlier.lines, later.lines
    if (a["file"], a["function"], earlier.is_needed) != (b["file"], b["function"], later.is_needed):
        return False
    if earlier.is_needed or is_library(a["file"]) or (a["calls"] and a["calls"] == b["calls"]):
        return True
    if b["line"] - a["line"] > LINES_APART:
        return False
    is_the_head = a["source"].startswith(("for ", "while ")) and b["line"] == a["line"] + 1
    if is_the_head or all(each.spot and each.spot.is_loop for each in (earlier, later)):
        return True
    made = re.findall(r"\w+", match[1]) if (match := ASSIGNED.match(a["source"])) else []
    used = set(re.findall(r"\w+", b["source"].partition("#")[0])) - {"self"}
    return min(earlier.share, later.share) >= JOINING and bool(used.intersection(made))


def _merged(parts: Iterable[Part]) -> list[Part]:
    """Return one part for all of `parts`, named after the costliest, or none for none."""
    own = sorted(parts, key=lambda each: -each.share)
    lines = {lines_of([line]): line for each in own for line in each.lines}
    paths, share = [path for each in own for path in each.paths], sum(e.share for e in own)
    return [replace(e, share=share, paths=paths, lines=[*lines.values()]) for e in own[:1]]


def _at_users_line(view: View, part: Part) -> Part:
    """Name a part that is in a library after its function, and point to the user's line for it."""
    if not part.spot or part.spot.is_users:
        return part
    frames = part.spot.path
    last = frames[-1]
    name = f"{PurePath(last['file']).stem}.{last['function']}"
    name = "collate" if last["function"] == "default_collate" else name
    callers = [each for each in frames if not is_library(each["file"])]
    words = [f"{PurePath(each['file']).stem} {each['function']}" for each in reversed(frames)]
    line = callers[-1] if callers else None if part.is_collating else _configuring(view, words)
    line = line or (built.line if (built := where_built(view)) else part.spot.line)
    return replace(part, spot=replace(part.spot, line=line), lines=[line], name=name)


def _configuring(view: View, words: Sequence[str]) -> schema.Frame | None:
    """Return the user's call of the dataset that is named like any of `words`, or that built it."""
    calls = [each for each in view.select(schema.Clue) if each["remark"] == "dataset_call"]
    methods = [each for each in calls if each["detail"] == "method"]
    alike = (e for text in words for e in methods if e["name"].rpartition("_")[2] in text.lower())
    builders = (each for each in calls if each not in methods)
    return next((each["frame"] for each in (*alike, *builders)), None)


def _is_in_a_transform(path: schema.CallPath, packages: tuple[str, ...]) -> bool:
    """Return whether the path ends in a library's pipeline, with none of the user's code below."""
    frames = path["frames"]
    below = len(list(takewhile(lambda each: is_library(each["file"]), reversed(frames))))
    callees = (each["calls"] or "" for each in frames[-below - 1 :])
    calls = [e for e in callees if e.startswith(packages) and e.endswith((".__call__", ".forward"))]
    return any(below or "Compose" in each for each in calls)  # else the user's line says it all


def _kind(stage: str) -> str:
    return stage.partition(" ")[0]  # a second transform of one kind has a number after it


def _transform_stages(view: View, transforms: dict[str, schema.Clue]) -> list[schema.Stage]:
    """Return the stages of libraries' transforms in their order, without those that hold others."""
    own = [each for each in view.select(schema.Stage) if _kind(each["name"]) in transforms]
    holders = {parent for each in own for parent in each["parents"]}
    return [each for each in own if each["name"] not in holders and each["inclusive_share"]]


def _of_transforms(
    view: View, stages: list[schema.Stage], transforms: dict[str, schema.Clue], whole: Part
) -> Iterator[Part]:
    """Divide `whole` as its stages were timed, and point to the lines that build them."""
    timed = sum(each["inclusive_share"] for each in stages)
    most = MOST_SCALED / (1 - _queued_between_stages(view))
    scale = min(most, whole.share / timed)
    if whole.share > most * timed:  # it has transforms that were not timed
        yield replace(whole, share=whole.share - scale * timed)
    parts = []
    for stage in stages:
        name = stage["name"]
        line = transforms[_kind(name)]["frame"] or _configuring(view, [name]) or whole.lines[0]
        share = scale * stage["inclusive_share"]
        parts.append(Part(share, Spot(line), whole.paths, [line], name, _reads(name)))
    fixed = list(takewhile(lambda each: not RANDOM_STAGE.search(each.name or ""), parts))
    names_tell = all(transforms[_kind(each["name"])]["detail"] == "monai" for each in stages)
    is_a_head = 1 < len(fixed) < len(parts) and fixed[0].is_needed
    if names_tell and is_a_head and not view.loader["is_stream"]:
        (first,), name = _merged(fixed), f"{fixed[0].name} to {fixed[-1].name}"
        yield replace(first, name=name, is_needed=False, is_deterministic=True)
        parts = parts[len(fixed) :]
    yield from parts


def _queued_between_stages(view: View) -> float:
    """A crowded core changes hands when a clock is read, so that wait is timed as `other`."""
    queued = max((each["queued_share"] or 0.0 for each in view.select(schema.Effort)), default=0.0)
    other = sum(each["share"] for each in view.select(schema.Stage) if each["name"] == "other")
    return min(queued, other, 0.9)


def _reads(stage: str) -> bool:
    return bool(READING_STAGE.search(stage))
