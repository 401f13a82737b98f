"""Works out how many frames of video a sample decodes."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from dlprof.records import schema

NEARBY = 6  # what reaching a frame would cost with keyframes 8 apart, in decoded frames


class Frames(NamedTuple):
    """For each sample."""

    decoded: float
    converted: float
    avoidable: float  # with keyframes 8 apart


def frames_of(effort: schema.Effort, videos: Sequence[schema.Video]) -> Frames | None:
    """Return None without video, or if it is not known how far its seeks go."""
    if not (counts := effort.get("video")) or (counts["blind_seeks"] and not videos):
        return None
    passed = (median(each["keyframe_spacing"] for each in videos) - 1) / 2 if videos else 0.0
    return Frames(
        counts["decoded_frames"] + counts["blind_seeks"] * passed,
        counts["converted_frames"],
        counts["avoidable_frames"] + counts["blind_seeks"] * max(0.0, passed - NEARBY),
    )
