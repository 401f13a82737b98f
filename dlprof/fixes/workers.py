"""The number of workers, and how far ahead they work. The tuner finds the values."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any

from dlprof.config.options import Count, Rule
from dlprof.fixes.base import Candidate, Fix, SearchState

OF_A_STREAM = "a stream's samples depend on its workers"
TO_THE_MAIN_PROCESS = "without workers, the dataset and the loop would see each other's changes"
Factor = Annotated[Any, Rule("a whole number, 1 or more", lambda v: type(v) is int and v > 0)]


@dataclass(frozen=True)
class Workers(Fix):
    name = "workers"
    sameness = "equivalent"
    depends_on = (*Fix.depends_on, "settings", "cores")
    needs_workers = False
    moves_samples = True

    num_workers: Count
    prefetch_factor: Factor = None

    @classmethod
    def choose(cls, found: list[Candidate], search: SearchState) -> Iterable[Candidate]:
        if search.is_stream:
            yield Candidate(cls(search.own_workers), "other workers", "loader", None, OF_A_STREAM)
        elif isinstance(best := search.tune(cls), Workers):
            yield best.as_candidate(search.own_workers)

    def as_candidate(self, before: int) -> Candidate:
        words = [f"workers {before} -> {self.num_workers}"] if before != self.num_workers else []
        arguments = f"num_workers={self.num_workers}"
        if self.prefetch_factor:
            words.append(f"prefetch {self.prefetch_factor}")
            arguments += f", prefetch_factor={self.prefetch_factor}"
        by_hand = f"DataLoader(..., {arguments})"
        risk = None if self.num_workers else TO_THE_MAIN_PROCESS
        return Candidate(self, ", ".join(words), "loader", by_hand, risk=risk)

    def refusal(self, loader: Any) -> str | None:
        from torch.utils.data import IterableDataset

        return OF_A_STREAM if isinstance(loader.dataset, IterableDataset) else None

    def settings(self) -> dict[str, Any]:
        if not self.num_workers:
            return {"num_workers": 0, "persistent_workers": False, "timeout": 0}
        ahead = {"prefetch_factor": self.prefetch_factor} if self.prefetch_factor else {}
        return {"num_workers": self.num_workers} | ahead
