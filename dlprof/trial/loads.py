"""The task of `workload=tensor_load`: times each reader on one checkpoint after another."""

import ctypes
import gc
import inspect
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dlprof import units
from dlprof.config import targets
from dlprof.config.options import Config
from dlprof.errors import DataError
from dlprof.instrument.core import session
from dlprof.records import ratio, schema
from dlprof.storage.locations import Location, parse_location
from dlprof.system import pagecache
from dlprof.tensorfiles import CEILING, NO_CACHE, contents, generate
from dlprof.tensorfiles.checkpoints import checkpoint_bytes
from dlprof.tensorfiles.reading import allocate
from dlprof.trial.build import Trial

UNMEASURED = schema.LoadTimes(
    priming_s=None,
    returned_s=None,
    ready_s=None,
    bytes_per_s=None,
    peak_memory_bytes=None,
    maps_page_cache=None,
)
# A cold cache holds at most this share of the file, and a warm one lacks at most this share.
CACHE_SLACK = 0.05
# A file's header and its other objects may take this much.
SLACK_BYTES = 1 << 20


@dataclass
class Reader:
    name: str
    format: str  # pt, safetensors, or bytes for whichever file there is
    read: Callable[[str], Any]


def run(
    trial: Trial,
    checkpoints: list[Config],
    readers: list[Config],
    caches: list[str],
    repeats: int,
    pin_memory: bool,
    labels: Config,
) -> None:
    """Time the readers on each checkpoint's `files`. One with `tensors` is generated first."""
    device = trial.device.torch
    pin_memory = pin_memory and device.type == "cuda"
    built = [_reader(each, str(device), pin_memory) for each in readers]
    for each in checkpoints:
        files = {kind: list(map(parse_location, paths)) for kind, paths in each["files"].items()}
        if "tensors" in each:
            _generate(trial, each)
        setting = schema.LoadSetting(
            fs_name=labels["fs_name"],
            device=str(device),
            pin_memory=pin_memory,
            size_bytes=each["size"],
        )
        contest = _ReaderComparison(trial, files, setting)
        if each.get("is_loose"):
            contest.leave_out_what_is_no_weights()
        contest.run(built, caches, repeats)
        for path in (
            path for paths in each["files"].values() for path in paths if "tensors" in each
        ):
            os.unlink(path)


def _reader(config: Config, device: str, pin_memory: bool) -> Reader:
    function = targets.factory({k: v for k, v in config.items() if k not in ("name", "format")})
    if "pin_memory" in inspect.signature(function).parameters:
        function = partial(function, pin_memory=pin_memory)
    return Reader(config["name"], config["format"], lambda path: function(path, device))


def _generate(trial: Trial, checkpoint: Config) -> None:
    trial.session.announce(f"generating {units.size(checkpoint['size'])}")
    tensors = generate.random_state_dict(
        checkpoint["size"], checkpoint["tensors"], trial.config["seed"]
    )
    for kind, (file,) in checkpoint["files"].items():
        path = Path(file)
        generate.save(tensors, path, kind)
        if checkpoint["keep_in"]:
            _keep(path, Path(checkpoint["keep_in"]) / path.name)


def _keep(path: Path, kept: Path) -> None:
    """Link or copy `path` to `kept`, without replacing a file that has appeared meanwhile."""
    try:
        os.link(path, kept)
    except OSError:  # the filesystem has no hard links
        with path.open("rb") as source, kept.open("xb") as copy:
            shutil.copyfileobj(source, copy)


@dataclass
class _ReaderComparison:
    """Compares the readers on one checkpoint."""

    trial: Trial
    files: dict[str, list[Location]]
    setting: schema.LoadSetting
    _expected: dict[tuple[Location, str], contents.Digests] = field(default_factory=dict)

    def leave_out_what_is_no_weights(self) -> None:
        """Drop the other pickles that a folder holds beside a checkpoint, such as arguments."""
        for file in list(self.files.get("pt", [])):
            self.trial.session.announce(f"checking {file.name}")
            try:
                self._digests(file, "pt")
            except DataError as error:
                if sum(map(len, self.files.values())) == 1:
                    raise
                self.files["pt"].remove(file)
                self.trial.session.record(
                    {"kind": "note", "code": "files_left_out", "message": f"Left out: {error}."}
                )
        self.files = {kind: files for kind, files in self.files.items() if files}
        self.setting["size_bytes"] = checkpoint_bytes(self.files)

    def run(self, readers: list[Reader], caches: list[str], repeats: int) -> None:
        """Time the readers. An untimed first load pays for imports, and drops those that fail."""
        readers = [reader for reader in readers if reader.format in (*self.files, "bytes")]
        first = NO_CACHE if NO_CACHE in caches else "warm"
        readers = [reader for reader in readers if self._is_sound(self._load(reader, first))]
        for repeat in range(repeats):
            for cache in caches:
                # Alternating, so that drift and each reader's after-effects favour none.
                loads = [self._load(r, cache) for r in readers[:: -1 if repeat % 2 else 1]]
                ceiling = next(
                    (each["ready_s"] for each in loads if each["reader"] == CEILING), None
                )
                for load in filter(self._is_sound, loads):
                    load["repeat"], load["ceiling_share"] = repeat, ratio(ceiling, load["ready_s"])
                    self.trial.session.record(load)

    def _is_sound(self, load: schema.Load) -> bool:
        if load["error"]:
            self.trial.session.record(load)
        return not load["error"]

    def _load(self, reader: Reader, cache: str) -> schema.Load:
        files = self.files.get(reader.format) or self.files.get("safetensors") or self.files["pt"]
        size = sum(file.stat().st_size for file in files)
        self.trial.session.announce(f"loading {units.size(size)} with {reader.name}, {cache} cache")
        expected = [self._digests(file, reader.format) for file in files]
        record: schema.Load = {
            "kind": "load",
            **self.setting,
            "reader": reader.name,
            "file_bytes": size,
            "cache_wanted": cache,
            "cache": _set_cache(files, cache),
            **UNMEASURED,
            "error": None,
            "repeat": None,
            "ceiling_share": None,
        }
        try:
            measured, loaded = self._timed(reader, files, size)
        except Exception as error:
            cause = session.describe_error(error)["cause"]
            return record | {"error": f"{reader.name} cannot read {files[0]}: {cause}"}
        for file, result, truth in zip(files, loaded, expected, strict=True):
            if wrong := contents.difference(contents.digests(result), truth):
                return record | {"error": f"{reader.name} misread {file}: {wrong}"}
        return {**record, **measured}

    def _timed(
        self, reader: Reader, files: list[Location], size: int
    ) -> tuple[schema.LoadTimes, list[Any]]:
        self.trial.device.empty_caches()
        priming_s = _prime_memory(size)
        before = _reset_peak_memory()
        began = time.perf_counter()
        loaded = [reader.read(str(file)) for file in files]
        returned = time.perf_counter()
        self.trial.device.synchronize()
        ready_s = time.perf_counter() - began
        tensors = [tensor for _, tensor in contents.named_tensors(loaded)]
        is_mapped = contents.maps_file(tensors)
        if is_mapped is not False:  # what was copied is in memory already
            touching = time.perf_counter()
            contents.touch_pages(tensors)
            ready_s += time.perf_counter() - touching
        return {
            "priming_s": priming_s,
            "returned_s": returned - began,
            "ready_s": ready_s,
            "bytes_per_s": size / ready_s,
            "peak_memory_bytes": before and max(0, _status_bytes("VmHWM") - before),
            "maps_page_cache": is_mapped,
        }, loaded

    def _digests(self, file: Location, kind: str) -> contents.Digests:
        if (file, kind) not in self._expected:
            self._expected[file, kind] = contents.file_digests(file, kind)
            self._note_slack(file, contents.tensor_bytes(self._expected[file, kind]))
        return self._expected[file, kind]

    def _note_slack(self, file: Location, used: int) -> None:
        if used and (size := file.stat().st_size) >= max(2 * used, used + SLACK_BYTES):
            message = (
                f"{file.name} is {units.size(size)}, but its tensors are only {units.size(used)}. "
                "A view is saved with its whole storage, so save tensor.clone()."
            )
            self.trial.session.record({"kind": "note", "code": "file_slack", "message": message})


def _set_cache(files: list[Location], wanted: str) -> str:
    """Evict or warm the files. Return the cache's real state: cold, warm, mixed or unknown."""
    gc.collect()  # a tensor that still maps the file would keep its pages
    if wanted == NO_CACHE:
        return NO_CACHE
    shares = [pagecache.prepare(Path(str(file)), is_cold=wanted == "cold") for file in files]
    known = [share for share in shares if share is not None]
    if len(known) < len(shares):
        return "unknown" if wanted == "cold" else "warm"
    if max(known) <= CACHE_SLACK:
        return "cold"
    return "warm" if min(known) >= 1 - CACHE_SLACK else "mixed"


def _prime_memory(size: int) -> float:
    """Touch and free as much memory as a load needs. Some virtual machines give idle memory back
    to their host and take seconds to fetch it, which would fall on whichever reader came next."""
    began = time.perf_counter()
    np.frombuffer(allocate(size + size // 4), np.uint8)[:: contents.PAGE] = 1
    return time.perf_counter() - began


def _reset_peak_memory() -> int | None:
    """Reset the peak, and return the RSS. Trim malloc first: what it kept would flatter a load."""
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
        return _status_bytes("VmRSS")
    return None


def _status_bytes(name: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0])
