"""Takes out of a batch's stages what a profile function added to them.

It slows the code between the transforms, and not the transforms themselves. Where that code is a
real part of the batch, the next batch runs without one, and shows what the code really takes.
"""

from collections import defaultdict
from dataclasses import dataclass

from dlprof.probes.stages import OTHER, Path, Timing

# Slowed code matters once it has this share of the batch's CPU time.
NOTABLE_SHARE = 0.1
# Two batches differ by this much anyway, so a smaller excess is put down to the slowing only as
# far as the events that were heard can explain it.
USUAL_DIFFERENCE = 0.15
COLD_EVENT_NS = 5_000
# Not even a loop of nothing but calls runs more than this many times slower.
WORST_SLOWDOWN = 50


@dataclass(frozen=True)
class Slowed:
    """The stages of some samples, of which those at `transforms` were found by their calls."""

    stages: list[Timing]
    transforms: set[Path]
    samples: int
    events: int = 0

    @property
    def is_notable(self) -> bool:
        slowed = sum(each.cpu for each in self.stages if self._was_slowed(each.path))
        return slowed > NOTABLE_SHARE * sum(each.cpu for each in self.stages)

    def scaled_to(self, samples: int) -> list[Timing]:
        factor = samples / self.samples
        return [
            Timing(path, round(wall * factor), round(cpu * factor), calls * factor)
            for path, wall, cpu, calls in self.stages
        ]

    def corrected(self, plain: list[Timing], samples: int) -> list[Timing]:
        """`plain` is a batch of that many samples, in which transforms were no stages."""
        stages = self.scaled_to(samples)
        parts_of: dict[Path, list[Timing]] = defaultdict(list)
        for each in stages:
            parts_of[self._without_transforms(each.path)].append(each)
        corrected = {each.path: each for each in stages}
        explained = self.events * COLD_EVENT_NS * samples // self.samples
        for truth in plain:
            if truth.path in parts_of:
                corrected |= self._shrunk(parts_of[truth.path], truth.cpu, explained)
            else:  # such as collate, in a batch that was timed only in part
                corrected[truth.path] = truth
        return list(corrected.values())

    def _shrunk(self, parts: list[Timing], true_cpu: int, explained: int) -> dict[Path, Timing]:
        slowed = [each for each in parts if self._was_slowed(each.path) and each.cpu]
        excess = sum(each.cpu for each in parts) - true_cpu
        if excess <= USUAL_DIFFERENCE * true_cpu:
            excess = min(excess, explained)
        if not slowed or excess <= 0:
            return {}
        share = min(excess / sum(each.cpu for each in slowed), 1 - 1 / WORST_SLOWDOWN)
        return {
            path: Timing(path, max(0, wall - round(cpu * share)), round(cpu * (1 - share)), calls)
            for path, wall, cpu, calls in slowed
        }

    def _was_slowed(self, path: Path) -> bool:
        holds_a_transform = any(
            each != path and each[: len(path)] == path for each in self.transforms
        )
        return path == (OTHER,) or holds_a_transform

    def _without_transforms(self, path: Path) -> Path:
        kept = [name for n, name in enumerate(path, start=1) if path[:n] not in self.transforms]
        return tuple(kept) or (OTHER,)
