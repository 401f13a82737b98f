"""`measure.cache`: sets the page cache's state for a dataset's own files before an epoch."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from dlprof import pagecache
from dlprof.probes.sources import hook, locator
from dlprof.trial.describe import length
from dlprof.trial.meter import Meter
from dlprof.trial.session import Session

FILES_CHECKED = 200
ROOT_ATTRIBUTES = ("root", "root_dir", "data_dir", "data_root", "folder", "directory", "path")


def prepare_cache(session: Session, meter: Meter, dataset: Any, epoch: int) -> None:
    wanted = session.measure.cache
    if wanted == "as_is" or (wanted == "warm" and epoch > 0):
        return
    session.announce(f"making the page cache {wanted}")
    files = sorted(_files_of(dataset))
    for nth, file in enumerate(files):
        with suppress(OSError):  # reading the sample will name an unreadable file
            (pagecache.evict if wanted == "cold" else pagecache.warm)(file)
        if nth % 1000 == 999:
            session.announce(f"making the page cache {wanted}: {nth + 1:,} of {len(files):,} files")
    if epoch == 0:
        checked = files[:: max(1, len(files) // FILES_CHECKED)]
        shares = [share for file in checked if (share := _cached_share(file)) is not None]
        cached = sum(shares) / len(shares) if shares else None
        meter.send("cache", wanted=wanted, files=len(files), cached_share=cached)


def _cached_share(file: Path) -> float | None:
    try:
        return pagecache.cached_share(file)
    except OSError:
        return None


def _files_of(dataset: Any) -> set[Path]:
    if listing := hook(dataset, "files"):
        return set(map(Path, listing()))
    if locate := locator(dataset):
        named = {Path(file) for file in map(locate, range(length(dataset) or 0)) if file}
        if named and next(iter(named)).is_file():
            return named
    for name in ROOT_ATTRIBUTES:
        root = getattr(dataset, "__dict__", {}).get(name)
        if root and isinstance(root, str | Path) and Path(root).exists():
            return {path for path in [Path(root), *Path(root).rglob("*")] if path.is_file()}
    return set()
