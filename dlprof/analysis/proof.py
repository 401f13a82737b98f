"""Sums up a proof: what each timed run gave, and the `proof` record."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from dlprof import units
from dlprof.analysis.comparison import NOISE, Repeats, compare_figure, loader_figures
from dlprof.analysis.diagnosis import findings
from dlprof.analysis.diagnosis.case import Case
from dlprof.analysis.diagnosis.data import duplicate_samples, repeated_randomness, same_order
from dlprof.analysis.loss import time_lost
from dlprof.analysis.pairs import MARGIN, SpeedupEstimate
from dlprof.analysis.result import rank_estimates, timed_windows
from dlprof.analysis.sameness.recorded import Judgement, LoaderRecording
from dlprof.analysis.steady import is_whole
from dlprof.analysis.views import View
from dlprof.records import group, schema


def epoch_rate(view: View) -> float | None:
    """Return the rate over the whole epochs after the first, restarts included. Return None behind
    a prefetching thread, which ends its epoch before the training does."""
    epochs = [each for each in view.select(schema.Epoch) if is_whole(each, view.loader["length"])]
    later = [own[1:] for own in group(epochs, lambda each: each["rank"]).values()]
    if len(later) < view.result["ranks"] or not all(later) or time_lost(view).is_behind_a_thread:
        return None
    return sum(sum(e["samples"] for e in own) / sum(e["duration_s"] for e in own) for own in later)


def timed_span(view: View) -> tuple[float, float]:
    """Return the start and end times of the batches that the rate is based on."""
    windows = timed_windows(view.records, rank_estimates(view.records))
    return windows[0]["time_s"], max(each["time_s"] + each["duration_s"] for each in windows)


DATA_RULES = (duplicate_samples, repeated_randomness, same_order)
# A stage that is less than this share of the largest, on both sides, is not worth a line.
MINOR_STAGE = 0.03


def proof_record(
    answer: SpeedupEstimate | None, judgement: Judgement, needed_s: float | None
) -> schema.Proof:
    """Build the `proof` record. `answer` is None if no pair of runs was finished."""
    return {
        "kind": "proof",
        "message": f"{speed_clause(answer)}, and {_data_clause(judgement)}.",
        "speedup": answer.speedup if answer else None,
        "speedup_ci95": answer.interval if answer else None,
        "outcome": answer.outcome if answer else "undecided",
        "pairs": answer.pairs if answer else 0,
        "smallest_change": answer.smallest_change if answer else None,
        "needed_s": needed_s,
        "sameness": judgement.sameness,
        "samples_compared": judgement.samples,
        "reason": judgement.reason,
        "difference": judgement.difference,
        "figures": [],
        "remarks": [],
    }


def speed_clause(answer: SpeedupEstimate | None) -> str:
    if answer is None or answer.interval is None:
        return "B's speed is undecided"
    if answer.outcome in ("faster", "slower"):
        factor, *ends = (
            each if answer.outcome == "faster" else 1 / each
            for each in (answer.speedup, *answer.interval)
        )
        return f"B is {gain_with_bounds(factor, ends, f' {answer.outcome}')}"
    bounds = f"{units.span(answer.interval, units.ratio)} times A's speed"
    if answer.outcome == "level":
        return f"B is level with A ({bounds})"
    return f"B's speed is undecided ({bounds})"


def gain_with_bounds(factor: float, ends: Sequence[float], word: str = "") -> str:
    digits = 2 if min(ends) < 1.25 or max(ends) - min(ends) < 0.2 else 1
    bounds = units.span(sorted(ends), lambda end: units.ratio(end, digits))
    return f"{units.ratio(factor, digits)}x{word} ({bounds})"


def _data_clause(judgement: Judgement) -> str:
    is_short = judgement.sameness != "different" and not judgement.has_a_second_epoch
    reach = ", and none of a second epoch" if is_short else ""
    compared = f"({units.count(judgement.samples, 'sample')} compared{reach})"
    if judgement.sameness == "unknown":
        return "whether its data is the same is unknown"
    if judgement.sameness == "close":
        return f"its batches are close, not exact {compared}"
    return f"its batches are {judgement.sameness} {compared}"


def figures(
    answer: SpeedupEstimate, a: list[View], b: list[View]
) -> Iterator[schema.ComparedFigure]:
    """Yield the throughput from `answer`, then the other figures, with only changed stages."""
    if answer.interval:
        yield {
            "name": "throughput, with restarts" if answer.is_by_epochs else "throughput",
            "unit": "rate",
            "a": answer.rates[0],
            "b": answer.rates[1],
            "ratio": answer.speedup,
            "ratio_ci95": list(answer.interval),
            "repeats": True,
            "verdict": answer.outcome,
            "undecided": answer.outcome == "undecided",
        }
    before, after = loader_figures(a), loader_figures(b)
    for name in before:
        if name not in after or name == "throughput":
            continue
        compared = compare_figure(name, before[name], after[name])
        if not compared["repeats"]:  # one pair has shown no noise to go by
            compared |= {"verdict": NOISE, "undecided": True}
        is_a_stage = name.startswith("stage ")
        has_changed = compared["verdict"] != NOISE and abs(compared["ratio"] - 1) > MARGIN
        if not is_a_stage or (has_changed and not _is_minor(name, before, after)):
            yield compared


def _is_minor(stage: str, *sides: dict[str, Repeats]) -> bool:
    def share(side: dict[str, Repeats]) -> float:
        times = {name: fmean(each.values) for name, each in side.items() if each.unit == "time"}
        return times.get(stage, 0.0) / max(times.values(), default=1.0)

    return max(map(share, sides)) < MINOR_STAGE


def remarks_on_speed(answer: SpeedupEstimate, a: list[View], b: list[View]) -> Iterator[str]:
    before, after = loader_figures(a), loader_figures(b)
    for side, own, other in (("A", before, after), ("B", after, before)):
        stages = [name for name in own if name.startswith("stage ") and name not in other]
        if stages := [name.removeprefix("stage ") for name in stages if not _is_minor(name, own)]:
            yield f"Stages only in {side}: {', '.join(stages)}."
    if answer.is_corrected:
        yield "The speed of the cores varied between the runs, and that was taken out."
    if not (answer.is_by_epochs or all(view.result["steady"] for view in a + b)):
        yield "Some runs had no steady rate. Measure each for longer, with --stop-after."
    restarts = [(v[0].loader["persistent_workers"], v[0].loader["start_method"]) for v in (a, b)]
    if restarts[0] != restarts[1] and not answer.is_by_epochs:
        yield (
            "A and B start their workers differently. What that costs at each new epoch is not in "
            "the speed, as the runs were too short: see the first batch, or raise --stop-after."
        )
    codes = {each["code"] for view in a for each in findings(Case.of(view), DATA_RULES)}
    for each in findings(Case.of(b[0]), DATA_RULES):
        if each["code"] not in codes:
            yield f"Only in B: {each['message']} Fix: {each['fix']}."


def remarks_on_data(
    pairs: list[tuple[LoaderRecording, LoaderRecording]], seen: list[str]
) -> Iterator[str]:
    """Yield remarks on what was compared. `seen` names both sides' loaders, training first."""
    a, b = pairs[0]
    samplers = a.facts["sampler"], b.facts["sampler"]
    if all(samplers) and samplers[0] != samplers[1]:
        yield f"B has another sampler ({samplers[1]}), which may group the samples differently."
    names = [x.name if x.name == y.name else f"{x.name} (in B, {y.name})" for x, y in pairs]
    has_later_epochs = all(len(t.epochs) > 1 for side in (a, b) for t in side.recordings.values())
    reach = "in its first epochs" if has_later_epochs else "at the start of its first epoch"
    if a.has_a_whole_epoch and not has_later_epochs:
        reach = "in its first epoch"
    others = f", and {', '.join(names[1:])}" if names[1:] else ""
    yield f"Batches were compared as they left {names[0]} {reach}{others}."
    paired = {each.name for pair in pairs for each in pair}
    if alone := [name for name in seen if name not in paired]:
        yield f"Not compared, as only one side reached it: {', '.join(alone)}."
    elif not (has_later_epochs or names[1:]):
        yield "Later epochs, and any validation loader, were not reached, and so not compared."
