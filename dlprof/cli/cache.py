"""`dlprof cache [clear]`: lists or removes the samples that the cache fix has stored."""

import argparse
import time
from collections.abc import Iterator

from dlprof import units
from dlprof.errors import ConfigError
from dlprof.reports import terminal
from dlprof.reports.blocks import Block, Cell, Sentence, Table
from dlprof.reports.console import show
from dlprof.storage import store
from dlprof.storage.folders import SAMPLES_VARIABLE, samples_folder


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="dlprof cache",
        description=f"List the samples that the cache fix has kept. {SAMPLES_VARIABLE} says where "
        f"they go, and {store.LIMIT_VARIABLE} how much they may take.",
    )
    parser.add_argument(
        "action",
        nargs="?",
        choices=["clear"],
        help="remove them. A running job only makes its anew",
    )
    action = parser.parse_args(arguments).action
    kept = sorted(
        map(store.summarize_cache_dir, store.cache_dirs(samples_folder())), key=lambda e: -e.used
    )
    if not kept:
        show(terminal.rendered([Sentence(f"No samples are cached in {samples_folder()}.")]))
    else:
        show(terminal.rendered(_cleared(kept) if action else _listed(kept)))
    return 0


def _listed(kept: list[store.CacheSummary]) -> Iterator[Block]:
    rows: list[list[Cell]] = [
        [
            each.about,
            f"{each.entries:,}",
            units.size(each.size_bytes),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(each.used)) if each.used else "",
        ]
        for each in kept
    ]
    yield Table(["of", "entries", "size", "last used"], rows, left=(0, 3))
    yield from (Sentence(f"{each.about} is off: {each.off}.") for each in kept if each.off)
    yield Sentence(
        f"{_size_of(kept)} in {samples_folder()}, of at most {units.size(store.limit_bytes())}. "
        "To remove it: dlprof cache clear"
    )


def _cleared(kept: list[store.CacheSummary]) -> Iterator[Block]:
    for each in kept:
        try:
            each.cache_dir.remove()
        except OSError as error:
            raise ConfigError(
                f"Cannot remove {each.cache_dir.folder}: {error.strerror}. Check that it is "
                "yours, and try again."
            ) from None
    yield Sentence(f"Removed {_size_of(kept)} of cached samples from {samples_folder()}.")


def _size_of(kept: list[store.CacheSummary]) -> str:
    return units.size(sum(each.size_bytes for each in kept))
