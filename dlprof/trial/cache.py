"""`measure.cache`: sets the page cache's state for a dataset's own files before an epoch."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from dlprof.instrument.core.session import Session
from dlprof.instrument.loaders.meter import Meter
from dlprof.instrument.objects.datasets import files_of, layers
from dlprof.instrument.objects.walk import fields
from dlprof.records import schema
from dlprof.storage.remote import RemotePath
from dlprof.system import pagecache

FILES_CHECKED = 200


def prepare_cache(session: Session, meter: Meter, dataset: Any, epoch: int) -> None:
    wanted = session.measure.cache
    if wanted == "as_is" or (wanted == "warm" and epoch > 0):
        return
    if any(isinstance(fields(layer).get("root"), RemotePath) for layer in layers(dataset)):
        if epoch == 0:
            message = f"measure.cache={wanted} did nothing: remote data is not in the page cache."
            session.record({"kind": "note", "code": "cache", "message": message})
        return
    session.announce(f"making the page cache {wanted}")
    files = sorted(files_of(dataset))
    for nth, file in enumerate(files):
        with suppress(OSError):  # reading the sample will name an unreadable file
            (pagecache.evict if wanted == "cold" else pagecache.warm)(file)
        if nth % 1000 == 999:
            session.announce(f"making the page cache {wanted}: {nth + 1:,} of {len(files):,} files")
    if epoch == 0:
        checked = files[:: max(1, len(files) // FILES_CHECKED)]
        shares = [
            share
            for file in checked
            if (share := _cached_share(file, wanted == "cold")) is not None
        ]
        cached = sum(shares) / len(shares) if shares else None
        record = schema.Cache(kind="cache", wanted=wanted, files=len(files), cached_share=cached)
        meter.send({"event": "cache", "record": record})


def _cached_share(file: Path, is_cold: bool) -> float | None:
    try:
        # To warm it again would hide that later files have pushed it out.
        return pagecache.prepare(file, True) if is_cold else pagecache.cached_share(file)
    except OSError:
        return None
