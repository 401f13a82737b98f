"""The sections of `dlprof fix`: its answer, the fixes tried, and each one in plain PyTorch."""

from collections.abc import Iterator

from dlprof import units
from dlprof.records import group, schema
from dlprof.records.run import Run
from dlprof.records.schema.fixes import Cached
from dlprof.reports.blocks import Block, Cell, Code, Facts, Lead, RunSection, Sentence, Span, Table

ADVICE = ("Cause", "Change")


def remedy_answer(run: Run) -> Iterator[Block]:
    for remedy in run.select(schema.Remedy):
        steps = remedy["next_steps"]
        yield Lead(remedy["message"], is_good=remedy["confirmed"] or not steps)
        if advice := [(label, steps[label]) for label in ADVICE if label in steps]:
            yield Facts(advice)
        yield from (Code(line, f"{label}:") for label, line in steps.items() if label not in ADVICE)


REMEDY = RunSection("Answer", 184, remedy_answer, ("fix",), is_conclusion=True)


def fixes(run: Run) -> Iterator[Block]:
    for loader, own in group(run.select(schema.Fix), lambda each: each["loader"]).items():
        own = sorted(
            own, key=lambda each: (not each["kept"], not each["is_offered"], "risk" not in each)
        )
        rows: list[list[Cell]] = [
            [_outcome(each), each["title"], _gain(each), _data(each)] for each in own
        ]
        yield Table(["", loader, "gain", "data"], rows, left=(0, 1, 3))
        for each in own:
            if each["kept"] and "cache" in each:
                yield Sentence(_describe_cache(loader, each["cache"]))


def _describe_cache(loader: str, cache: Cached) -> str:
    size, share = cache["size_bytes"], cache["share"]
    said = f"The cache of {loader} will take about {units.size(size * share)}"
    said += "." if share == 1 else f", for the {units.percent(share)} of its samples that fit."
    if not (cache["first_speedup"] and cache["later_speedup"] and cache["run_speedup"]):
        return said
    return (
        f"{said} With all its fixes, the loader alone is {units.times(cache['first_speedup'])} as "
        f"fast in the first epoch, and {units.times(cache['later_speedup'])} in later ones. That "
        f"is {units.times(cache['run_speedup'])} over {units.count(cache['epochs'], 'epoch')}."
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


def _data(fix: schema.Fix) -> str:
    if "risk" in fix:
        return f"could change: {fix['risk']}"
    if not (fix["kept"] or fix["is_offered"]):
        return fix["reason"] or ""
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
