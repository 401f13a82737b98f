"""What the supervisor tells whoever shows its progress."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    label: str
    activity: str
    elapsed_s: float
    remaining_s: float | None
    silence_s: float
    batches: int
    samples_per_s: float | None
    memory_bytes: int | None


class Display:
    """Shows nothing; the terminal's displays build on it."""

    def show(self, progress: Progress) -> None:
        """Called several times a second."""

    def relay(self, lines: list[str]) -> None:
        """Pass on what a trial printed."""

    def close(self) -> None:
        """The run is over."""
