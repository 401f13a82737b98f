"""`workload=tensor_load`: how fast checkpoints load from some storage, and with which reader."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal

from dlprof import units
from dlprof.config.options import ByteSize, Config, PathText, Positive, Rule, parse_bytes
from dlprof.errors import ConfigError, DataError, missing_extra
from dlprof.records import known, schema, select
from dlprof.storage.locations import Location, is_url, parse_location
from dlprof.storage.remote import RemotePath
from dlprof.supervisor.processes.launch import Launcher
from dlprof.supervisor.provenance import filesystem
from dlprof.supervisor.run import Supervisor
from dlprof.supervisor.trial import Outcome
from dlprof.system.machine import usable_memory
from dlprof.tensorfiles import NO_CACHE
from dlprof.tensorfiles.checkpoints import (
    Format,
    checkpoint_bytes,
    checkpoint_files,
    is_legacy,
    is_loose,
    require_valid_file,
    training_state_files,
)

READERS_MODULE = "dlprof.tensorfiles.readers"
READERS: dict[str, Config] = {
    "torch": {"_target_": f"{READERS_MODULE}.torch_load", "format": "pt"},
    "torch_mmap": {"_target_": f"{READERS_MODULE}.torch_load", "format": "pt", "mmap": True},
    "safetensors": {"_target_": f"{READERS_MODULE}.safetensors", "format": "safetensors"},
    "runai": {"_target_": f"{READERS_MODULE}.runai", "format": "safetensors"},
    "parallel": {"_target_": f"{READERS_MODULE}.parallel", "format": "safetensors"},
    "raw": {"_target_": f"{READERS_MODULE}.raw", "format": "bytes"},
}
CANNOT_MAP = "a file in the format from before torch 1.6 cannot be mapped"
NEED_A_FILE = {f"{READERS_MODULE}.{name}" for name in ("torch_load", "safetensors", "runai")}
MAX_TENSORS = 100_000
# Writing holds the tensors and a copy, and a warm load holds them in the page cache as well.
MEMORY_FACTOR = 2


def _is_reader(value: Any) -> bool:
    if isinstance(value, dict):
        return "_target_" in value and value.get("format") in ("pt", "safetensors")
    return isinstance(value, str) and value in READERS


ReaderChoice = Annotated[
    Any,
    Rule(
        f"one of {', '.join(READERS)}, or {{_target_:my.load,format:pt}} (or format:safetensors)",
        _is_reader,
    ),
]


@dataclass(frozen=True)
class TensorLoad:
    """Times each reader on the user's checkpoint, or on generated ones of doubling sizes."""

    reads = ("device",)

    begin: ByteSize
    end: ByteSize
    dir: PathText
    readers: list[ReaderChoice]
    caches: list[Literal["cold", "warm"]]
    fs_name: Any = None
    path: PathText | None = None
    tensors: Positive = 1
    keep: bool = False
    generate: bool = True
    repeats: Positive = 3
    pin_memory: bool = False

    @staticmethod
    def check(options: Config) -> None:
        try:
            TensorLoad(**options)._check()
        except DataError as error:
            raise ConfigError(f"{'path' if options['path'] else 'dir'}: {error}.") from None

    def run(self, supervisor: Supervisor) -> Outcome:
        # Generated files lie in a folder that a guardian removes, however the run ends.
        guardian = Launcher(self._folder, prefix=".dlprof-") if self._generates else None
        try:
            checkpoints = self._checkpoints(guardian.scratch if guardian else None)
            task: Config = {"_target_": "dlprof.trial.loads.run", "_recursive_": False}
            task |= {
                "checkpoints": checkpoints,
                "readers": self._readers_for(checkpoints[0]["files"]),
            }
            caches = [NO_CACHE] if self._is_remote else self.caches
            task |= {"caches": caches, "repeats": self.repeats, "pin_memory": self.pin_memory}
            fs_name = self.fs_name or self._storage_type
            outcome = supervisor.trial(
                "tensor_load",
                task | {"labels": {"fs_name": fs_name and str(fs_name)}},
                {"ranks": 1},
            )
        finally:
            if guardian:
                guardian.close()
        for code, message in self._left_out(checkpoints[0]["files"], task["readers"]):
            supervisor.write({"kind": "note", "code": code, "message": message})
        errors = dict.fromkeys(
            known(each["error"] for each in select(supervisor.records, schema.Load))
        )
        is_failure = errors and outcome.status == "ok"
        return replace(outcome, status="failed", error="\n".join(errors)) if is_failure else outcome

    @property
    def _generates(self) -> bool:
        return self.generate and not self.path

    @property
    def _place(self) -> Location:
        """Return the location of the user's checkpoint, or else of the generated ones."""
        try:
            place = parse_location(self.path) if self.path else self._folder
        except ConfigError as error:
            raise ConfigError(f"path: {error}") from None
        return place.absolute() if isinstance(place, Path) else place

    @property
    def _is_remote(self) -> bool:
        return isinstance(self._place, RemotePath)

    @property
    def _storage_type(self) -> str | None:
        if isinstance(place := self._place, RemotePath):
            return place.scheme
        where = filesystem(place)
        return where["type"] if where else None

    @property
    def _folder(self) -> Path:
        return Path(self.dir).expanduser().absolute()

    @property
    def _readers(self) -> list[Config]:
        return [
            READERS[each] | {"name": each}
            if isinstance(each, str)
            else {"name": each["_target_"]} | each
            for each in self.readers
        ]

    @property
    def _sizes(self) -> list[int]:
        begin, end = parse_bytes(self.begin), parse_bytes(self.end)
        return [begin << doublings for doublings in range((end // begin).bit_length())]

    def _readers_for(self, files: dict[str, Any]) -> list[Config]:
        fitting = [reader for reader in self._readers if reader["format"] in (*files, "bytes")]
        if self._is_remote:
            return [reader for reader in fitting if reader["_target_"] not in NEED_A_FILE]
        cannot_map = not self._generates and any(map(is_legacy, files.get("pt", ())))
        return [reader for reader in fitting if not (cannot_map and reader.get("mmap"))]

    def _left_out(self, files: dict[str, Any], used: list[Config]) -> Iterator[tuple[str, str]]:
        idle = [reader for reader in self._readers if reader not in used]
        if names := ", ".join(each["name"] for each in idle if each["format"] not in files):
            yield (
                "readers_left_out",
                f"Left out, since the checkpoint is not in their format: {names}.",
            )
        if names := ", ".join(each["name"] for each in idle if each["format"] in files):
            why = "they cannot read a URL" if self._is_remote else CANNOT_MAP
            yield "readers_left_out", f"Left out, since {why}: {names}."
        folder = self._place
        if self.path and is_loose(folder) and (state := training_state_files(folder)):
            names = ", ".join(file.name for file in state[:8])
            yield "files_left_out", f"Left out, since they are not the model's weights: {names}."

    def _files(self, folder: Path, size: int) -> dict[Format, list[Path]]:
        kinds = {reader["format"] for reader in self._readers} - {"bytes"} or {"safetensors"}
        return {kind: [folder / f"{size}.{kind}"] for kind in sorted(kinds)}

    def _checkpoints(self, scratch: Path | None) -> list[Config]:
        if self.path:
            files = checkpoint_files(path := self._place)
            return [{"size": checkpoint_bytes(files), "files": files, "is_loose": is_loose(path)}]
        made = {"tensors": self.tensors, "keep_in": self.keep and self._folder} if scratch else {}
        return [
            {"size": size, "files": self._files(scratch or self._folder, size)} | made
            for size in self._sizes
        ]

    def _check(self) -> None:
        names = [reader["name"] for reader in self._readers]
        for key, values in (("readers", names), ("caches", self.caches)):
            if not values or len(set(values)) < len(values):
                raise ConfigError(
                    f"{key}: give at least one, and each once (a reader can have a name)."
                )
        if "runai" in self.readers and not find_spec("runai_model_streamer"):
            raise missing_extra("readers: runai", "runai-model-streamer")
        if not self.path and is_url(self.dir):
            raise ConfigError(
                "dir: dlprof writes nothing to a URL. Upload a checkpoint, and give its URL as "
                "workload.path."
            )
        if not self.path and not self._sizes:
            raise ConfigError(
                f"end: {self.end} is less than workload.begin, {self.begin}. Raise it."
            )
        if self.tensors > MAX_TENSORS:
            raise ConfigError(f"tensors: {self.tensors:,} is over the limit of {MAX_TENSORS:,}.")
        checkpoints = self._checkpoints(None)
        for kind, file in (
            (k, f) for each in checkpoints for k, fs in each["files"].items() for f in fs
        ):
            if not self._generates:
                require_valid_file(file, kind)
            elif self.keep and os.path.lexists(file):
                raise ConfigError(
                    f"keep: {file} exists, and dlprof never replaces a file. Read it with "
                    "workload.generate=false, or choose another workload.dir."
                )
        if not self._readers_for(files := checkpoints[0]["files"]):
            if self._is_remote:
                raise ConfigError("readers: none of them reads this URL. Add parallel or raw.")
            if any(reader["format"] in files for reader in self._readers):
                raise ConfigError(f"readers: {CANNOT_MAP}. Add the reader torch.")
            raise ConfigError(f"readers: none of them reads {' or '.join(files)} files.")
        self._check_room(checkpoints)

    def _check_room(self, checkpoints: list[Config]) -> None:
        largest, key = checkpoints[-1]["size"], "path" if self.path else "end"
        memory = usable_memory()
        if (needed := largest * (MEMORY_FACTOR if self._generates else 1)) > memory:
            raise ConfigError(
                f"{key}: a checkpoint of {units.size(largest)} needs {units.size(needed)} of RAM, "
                f"and {units.size(memory)} is available. Use a smaller one."
            )
        if not self._generates:
            return
        if not (self._folder.is_dir() and os.access(self._folder, os.W_OK | os.X_OK)):
            raise ConfigError(
                f"dir: {self.dir} is not a writable folder; give one on the storage to test."
            )
        needed = sum(
            each["size"] * len(each["files"]) for each in checkpoints[0 if self.keep else -1 :]
        )
        if needed > (free := shutil.disk_usage(self._folder).free):
            raise ConfigError(
                f"end: the files need {units.size(needed)} in {self._folder}, which has "
                f"{units.size(free)} free. Lower it, or choose another workload.dir."
            )
