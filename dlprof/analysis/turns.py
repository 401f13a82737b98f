"""What a proof takes from one timed run."""

from dlprof.analysis.loss import loss_of
from dlprof.analysis.result import rank_estimates, timed_windows
from dlprof.analysis.steady import is_whole
from dlprof.analysis.views import View
from dlprof.records import group, schema


def epoch_rate(view: View) -> float | None:
    """Of the whole epochs after the first, which have their restarts in them. A thread that
    prefetches ends its epoch before the training does, so its epochs say nothing."""
    epochs = [each for each in view.select(schema.Epoch) if is_whole(each, view.loader["length"])]
    later = [own[1:] for own in group(epochs, lambda each: each["rank"]).values()]
    if len(later) < view.result["ranks"] or not all(later) or loss_of(view).is_behind_a_thread:
        return None
    return sum(sum(e["samples"] for e in own) / sum(e["duration_s"] for e in own) for own in later)


def timed_span(view: View) -> tuple[float, float]:
    """When the batches came that the rate rests on."""
    windows = timed_windows(view.records, rank_estimates(view.records))
    return windows[0]["time_s"], max(each["time_s"] + each["duration_s"] for each in windows)
