"""Shows a running trial on standard error: a bar on a terminal, and plain lines elsewhere."""

import sys
import time
from contextlib import suppress

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from dlprof import units
from dlprof.records.progress import Display, Progress
from dlprof.reports.console import console, text

LINE_EVERY_S = 5.0
REDRAW_S = 0.25
# A silence this long is shown to the user.
NOTICEABLE_SILENCE_S = 10.0


def display(title: str, log_every: int | None) -> Display:
    return LiveBar(title, log_every) if sys.stderr.isatty() else ProgressLines(title, log_every)


def _facts(progress: Progress) -> list[str]:
    is_silent = progress.silence_s >= NOTICEABLE_SILENCE_S
    remaining = progress.remaining_s
    facts = [
        progress.samples_per_s and f"{units.number(progress.samples_per_s)} samples/s",
        progress.memory_bytes and units.size(progress.memory_bytes),
        f"no progress for {units.duration(progress.silence_s)}" if is_silent else None,
        f"ETA {units.duration(remaining + 0.5)}" if remaining and not is_silent else None,
    ]
    return [fact for fact in facts if isinstance(fact, str)]


class MessageDisplay(Display):
    """Prints messages but no progress, for a terminal that belongs to a watched script."""

    def __init__(self) -> None:
        self._console = console(sys.stderr)
        self._said: set[str] = set()

    def remark(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.relay([message])

    def relay(self, lines: list[str]) -> None:
        with suppress(OSError):  # the terminal has closed; the records still matter
            self._console.print(text("\n".join(lines)), soft_wrap=True)


class ProgressLines(MessageDisplay):
    """Prints a progress line every `log_every` batches, or else every few seconds."""

    def __init__(self, title: str, log_every: int | None) -> None:
        super().__init__()
        self._title, self._log_every = title, log_every
        self._logged: tuple[str, int] = ("", 0)

    def show(self, progress: Progress) -> None:
        every = self._log_every
        mark = progress.batches // every if every else int(progress.elapsed_s / LINE_EVERY_S)
        if mark and (progress.label, mark) != self._logged:
            self._logged = progress.label, mark
            facts = [
                progress.activity,
                units.count(progress.batches, "batch", "batches"),
                *_facts(progress),
            ]
            counter = self._title.partition(" ")[0]
            when = f"{counter} {progress.label} {units.seconds(progress.elapsed_s)}".strip()
            self.relay([f"{when}: {', '.join(facts)}"])


class LiveBar(ProgressLines):
    """Redraws a progress bar in place."""

    def __init__(self, title: str, log_every: int | None) -> None:
        super().__init__(title, log_every)
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._drawn = 0.0

    def show(self, progress: Progress) -> None:
        if self._log_every:
            super().show(progress)
        if time.monotonic() < self._drawn + REDRAW_S:
            return
        self._drawn = time.monotonic()
        remaining = progress.remaining_s
        total = None if remaining is None else progress.elapsed_s + remaining
        line = Table.grid(padding=(0, 1))
        line.add_row(
            ProgressBar(total, progress.elapsed_s, width=16),
            text(", ".join([progress.activity, *_facts(progress)])),
        )
        whole = Table.grid()
        whole.add_row(text(f"{self._title} {progress.label}".strip(), "bold"))
        whole.add_row(line)
        with suppress(OSError):
            self._live.start()
            self._live.update(whole, refresh=True)

    def close(self) -> None:
        with suppress(OSError):
            self._live.stop()
