"""One run each of a sweep and of an image folder, and one of ten times the size."""

import os

from PIL import Image

from dlprof import units
from dlprof.records.run import read_runs

from harness import command, finish, folder, time_and_memory, verdict

BRIEF = ("measure.min_seconds=0.3", "measure.max_seconds=0.6")
FILES_A_CLASS = 1000
# One run of each size is timed, and this machine's speed wanders.
SLACK = 1.25


def sweep(jobs):
    return ["-m", "dataset=synthetic", "loader.batch_size=1", f"seed=range({jobs})"]


def image_folder(files):
    """Hard links, which take no room."""
    root = folder()
    for label in range(files // FILES_A_CLASS):
        (root / str(label)).mkdir(parents=True)
        Image.new("RGB", (64, 64)).save(first := root / str(label) / "0.jpg")
        for number in range(1, FILES_A_CLASS):
            os.link(first, first.with_stem(str(number)))
    return [f"dataset.root={root}"]


def measure(overrides):
    figures = time_and_memory(command(out := folder(), *overrides, *BRIEF))
    assert all(run.summary["status"] == "ok" for run in read_runs(out))
    return figures


def main():
    for unit, make, size in (("jobs", sweep, 10), ("files", image_folder, 100_000)):
        small, large = (measure(make(count)) for count in (size, 10 * size))
        verdict(
            all(more <= 10 * SLACK * less for less, more in zip(small, large, strict=True)),
            f"{size:,} to {10 * size:,} {unit}: {small[0]:.0f} to {large[0]:.0f} s; the supervisor {units.size(small[1])} to {units.size(large[1])}",
            "linear, within 25%",
        )


if __name__ == "__main__":
    main()
    finish()
