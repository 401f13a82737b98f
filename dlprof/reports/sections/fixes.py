"""The sections of `dlprof fix`: its answer, the fixes tried, and each one in plain PyTorch."""

import re
from collections.abc import Iterator

from dlprof import units
from dlprof.records import group, schema
from dlprof.records.run import Run
from dlprof.records.schema.fixes import Cached
from dlprof.reports.blocks import (
    Block,
    Cell,
    Chart,
    Code,
    Facts,
    Figure,
    Figures,
    Lead,
    RunSection,
    Sentence,
    Span,
    Table,
)
from dlprof.reports.charts import GREY, bars

KEPT = "#1f9d7a"
ADVICE = ("Cause", "Change")
# What the user can do about a refusal, by the words of its reason. The first that fits counts.
WAYS_OUT = {
    "keeps changing|as it runs": "Make that change between epochs, and set the workers by hand",
    "repeat the draws|goes on to use|draws random|not repeat|samples differ|results if they run": (
        "Draw from the global generators, in a transform at the end of a Compose"
    ),
    "changes as samples are read|cannot be followed": (
        "Keep that state in local variables, or set it up in __init__"
    ),
    "an open (file|connection)|a socket": "Open it in __getitem__, and close it there",
    "writes files|changes files|another program": "Prepare those files before training",
    "may keep a position": "If it does not, set the workers by hand",
    "worker_init_fn has never run": "Give the loader one worker, and run dlprof fix again",
    "a stream's samples depend": "If it shards by worker, set them by hand and run dlprof prove",
    "seeds a global generator": "Use a local generator there",
    "share their memory": "Return a copy from __getitem__",
    "exact type": "Use isinstance() there",
    "knows the epoch": "If its samples ignore the epoch, rename that attribute",
    "native code|over a network|threads of its own|shared memory|processes share|more than": (
        "If that data never changes, make the change by hand"
    ),
}


def remedy_answer(run: Run) -> Iterator[Block]:
    for remedy in run.select(schema.Remedy):
        steps = remedy["next_steps"]
        yield Lead(remedy["message"], is_good=remedy["confirmed"] or not steps)
        if advice := [(label, steps[label]) for label in ADVICE if label in steps]:
            yield Facts(advice)
        if warnings := remedy.get("warnings"):
            yield Facts([("Warning", each) for each in warnings])
        yield from (Code(line, f"{label}:") for label, line in steps.items() if label not in ADVICE)


REMEDY = RunSection("Answer", 184, remedy_answer, ("fix",), is_conclusion=True)


def figures(run: Run) -> Iterator[Block]:
    tried = run.select(schema.Fix)
    kept = Figure(f"{sum(each['kept'] for each in tried)} of {len(tried)}", "fixes kept", "")
    for proof in run.select(schema.Proof) if tried else ():
        bounds = units.interval(proof["speedup_ci95"] or (1, 1), units.times)
        compared = f"{units.count(proof['samples_compared'], 'sample')} compared"
        gain = Figure(units.times(proof["speedup"] or 1), "as fast", bounds)
        yield Figures([gain, kept, Figure(proof["sameness"], "batches", compared)])


FIX_FIGURES = RunSection("The gain", 185, figures, terminal=(), is_conclusion=True)


def fixes(run: Run) -> Iterator[Block]:
    for loader, own in group(run.select(schema.Fix), lambda each: each["loader"]).items():
        own = sorted(
            own, key=lambda each: (not each["kept"], not each["is_offered"], "risk" not in each)
        )
        rows: list[list[Cell]] = [
            [_outcome(each), each["title"], _gain(each), _data(each)] for each in own
        ]
        yield Table(["", loader, "gain", "data"], rows, left=(0, 1, 3))
        yield from _chart(loader, own)
        for each in own:
            if each["kept"] and "cache" in each:
                yield Sentence(_describe_cache(loader, each["cache"]))


def _chart(loader: str, tried: list[schema.Fix]) -> Iterator[Chart]:
    if timed := [each for each in tried if each["speedup"]]:
        names = [f"{each['title']}  {_gain(each)}" for each in timed]
        gains = [100 * ((each["speedup"] or 1) - 1) for each in timed]
        colours = {"color": [KEPT if each["kept"] else GREY for each in timed]}
        caption = f"The gain of each fix in {loader}, on top of those before it. Grey: not kept."
        yield Chart(bars(names, {"gain": gains}, "percent faster", marker=colours), caption)


def _describe_cache(loader: str, cache: Cached) -> str:
    size, share = cache["size_bytes"], cache["share"]
    said = f"The cache of {loader} will take about "
    if size is None:
        said += f"{units.size(cache.get('sample_bytes', 0))} a sample. The gain holds if all fit."
    else:
        said += units.size(size * share)
        said += "." if share == 1 else f", for the {units.percent(share)} of its samples that fit."
    if not (cache["first_speedup"] and cache["later_speedup"] and cache["run_speedup"]):
        return said
    foreseen = " The first epoch's figure is worked out from the cost of a frame."
    return (
        f"{said} With all its fixes, the loader is {units.times(cache['first_speedup'])} as "
        f"fast in the first epoch, and {units.times(cache['later_speedup'])} in later ones. That "
        f"is {units.times(cache['run_speedup'])} over {units.count(cache['epochs'], 'epoch')}."
        f"{foreseen * cache.get('is_first_foreseen', False)}"
    )


def _outcome(fix: schema.Fix) -> Span:
    if fix["kept"]:
        return Span("kept", "good")
    if fix["is_offered"]:
        return Span("offered", "caution")
    if "risk" in fix:
        return Span("advice", "caution")
    return Span("skipped" if (fix["reason"] or "").startswith("not tried") else "rejected")


def _gain(fix: schema.Fix) -> str:
    return units.times(fix["speedup"]) if fix["speedup"] else units.UNKNOWN


def _with_a_way_out(reason: str, location: str | None) -> str:
    way_out = next((text for words, text in WAYS_OUT.items() if re.search(words, reason)), None)
    place = f" (see {units.short_path(location)})" if location else ""
    return f"{reason.rstrip('.')}{place}. {way_out}" if way_out else reason


def _data(fix: schema.Fix) -> str:
    if "risk" in fix:
        return f"could change: {_with_a_way_out(fix['risk'], fix['location'])}"
    if not (fix["kept"] or fix["is_offered"]):
        return _with_a_way_out(fix["reason"] or "", fix["location"])
    said = str(fix["sameness"])
    if fix["mean_error"] is not None:
        mean, largest = units.error(fix["mean_error"]), units.brief(fix["largest_error"] or 0)
        said += f": {mean} grey levels on average, {largest} at most"
    if fix["saved_bytes"]:
        said += f"; the workers held {units.size(fix['saved_bytes'])} less"
    return f"{said}. Add --allow {fix['sameness']}" if fix["is_offered"] else said


FIXES_TRIED = RunSection("Fixes", 182, fixes, ("fix",), is_conclusion=True)


def by_hand(run: Run) -> Iterator[Block]:
    told: set[tuple[str | None, str]] = set()
    for fix in run.select(schema.Fix):
        location, code = fix["location"], fix["by_hand"]
        is_useful = fix["kept"] or fix["is_offered"] or "risk" in fix
        if code and is_useful and (location, code) not in told:
            told.add((location, code))
            place = f"{units.short_path(location)}: " if location else ""
            risk = f". First rule out this risk: {fix['risk']}" if "risk" in fix else ""
            yield Code(code, f"{place}{fix['title']}{risk}")


BY_HAND = RunSection("The same in plain PyTorch", 181, by_hand, ("fix",))
