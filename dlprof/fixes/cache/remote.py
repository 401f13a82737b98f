"""Caches the objects that a dataset reads from a bucket through boto3, s3fs or obstore.

Asking for each object's ETag would take as long as fetching it. So each folder is listed once an
epoch, with the dataset's own client.
"""

import asyncio
import io
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import xxhash

from dlprof.fixes import notices
from dlprof.fixes.cache import codec
from dlprof.fixes.cache.checks import SpotChecks
from dlprof.fixes.state import files
from dlprof.instrument.core.hooks import for_good, hook
from dlprof.storage.store import CacheDir

PATIENCE_S = 2.0  # for a listing. Until it has come, its objects are fetched as usual

Lister = Callable[[str], Iterator[tuple[str, str]]]  # gives the keys and ETags in a folder


class WantedObject(NamedTuple):
    origin: str  # a checksum of the endpoint and the bucket
    key: str
    request: str


@dataclass
class _Listing:
    is_done: threading.Event = field(default_factory=threading.Event)
    marks: Any = None  # sorted, 8 bytes for each object
    deadline: float = field(default_factory=lambda: time.monotonic() + PATIENCE_S)


class RemoteCache:
    """Tracks remote objects' ETags and cached bytes, in one worker for one epoch."""

    def __init__(self, cache_dir: CacheDir, fix_name: str = "cache") -> None:
        self.cache_dir, self.fix_name, self._began = cache_dir, fix_name, time.time_ns()
        self.keeps_bytes = self.serves = False
        self.memory: dict[WantedObject, Any] | None = None  # of answers, while a sample is checked
        self._checks = SpotChecks(cache_dir, fix_name)
        self._listers: dict[str, Lister] = {}
        self._listings: dict[tuple[str, str], _Listing] = {}

    @contextmanager
    def remembering(self) -> Iterator[None]:
        """Fetch each object only once within the block."""
        self.memory = {}
        try:
            yield
        finally:
            self.memory = None

    def can_list(self, origin: str) -> bool:
        """Return whether the dataset has used this bucket yet, and so revealed its client."""
        return origin in self._listers

    def listing(self, origin: str, key: str) -> _Listing | None:
        """Return the listing of `key`'s folder, started if need be, or None without a client."""
        if not self.can_list(origin):
            return None
        place, new = (origin, key.rpartition("/")[0]), _Listing()
        if (listing := self._listings.setdefault(place, new)) is new:
            threading.Thread(target=self._list, args=(*place, listing), daemon=True).start()
        return listing

    def is_current(self, origin: str, key: str, etag: str) -> bool:
        if not (listing := self.listing(origin, key)):
            return False
        listing.is_done.wait(listing.deadline - time.monotonic())
        if listing.marks is None:
            return False
        at = listing.marks.searchsorted(mark := np.uint64(_mark(key, etag)))
        return bool(at < len(listing.marks) and listing.marks[at] == mark)

    def _list(self, origin: str, folder: str, listing: _Listing) -> None:
        name = f"listing {origin} {folder}".encode(errors="surrogatepass")
        try:
            with files.unnoted():
                shared = self.cache_dir.get(name)  # by another worker or rank
                began, marks = codec.loads(shared) if shared else (0, None)
                if not self._began <= began <= time.time_ns():
                    began, found = time.time_ns(), self._listers[origin](folder)
                    marks = np.sort(np.fromiter((_mark(*each) for each in found), np.uint64))
                    self.cache_dir.put(name, codec.dumps((began, marks)))
            listing.marks = marks
        except Exception as error:
            notices.print_from_first_worker(
                f"the cache serves no objects from a folder that cannot be listed "
                f"({type(error).__name__}), since it cannot tell whether they have changed."
            )
        finally:
            listing.is_done.set()

    def kept(self, wanted: WantedObject, lister: Lister) -> Any:
        """Return the stored response, or None if it is missing, stale or due for a spot check."""
        self._listers[wanted.origin] = lister
        if self.memory is not None:
            return self.memory.get(wanted)
        if self.serves and (entry := self._entry(wanted)):
            etag, answer = entry
            if self.is_current(wanted.origin, wanted.key, etag) and not self._checks.is_due(1):
                notices.ledger.unreported_hits += 1
                return answer
        return None

    def fetched(self, wanted: WantedObject, etag: str | None, answer: Any) -> None:
        """Record that an object was fetched, and store its response unless `answer` is None."""
        if sources := files.current_sources():
            sources.objects.append((wanted.origin, wanted.key, etag or ""))
            sources.doubt = sources.doubt if etag else files.NETWORK
        if not (etag and answer):
            return
        if self.memory is not None:
            self.memory[wanted] = answer
            return
        before = self._entry(wanted) if self.serves else None
        if before and before[0] == etag:
            self._checks.judge(before[1][1] == answer[1], f"the object {wanted.key}", 0.0)
            return
        with files.unnoted(), suppress(codec.Unstorable):
            self.cache_dir.put(repr(wanted).encode(), codec.dumps((etag, answer)))

    def _entry(self, wanted: WantedObject) -> Any:
        with files.unnoted(), suppress(Exception):
            return codec.loads(self.cache_dir.get(repr(wanted).encode()))
        return None


def _mark(key: str, etag: str) -> int:
    return xxhash.xxh3_64_intdigest(f"{key} {etag.strip(chr(34))}".encode(errors="surrogatepass"))


active: RemoteCache | None = None  # while a batch is being made


LARGEST_BYTES = 256 << 20
# With any other, such as a version or a key to decrypt with, a request is left alone.
PLAIN_PARAMETERS = {"Bucket", "Key", "Range", "IfMatch", "RequestPayer"}
OBSTORES_KNOWN = ("get", "parse_scheme")


def hook_clients() -> None:
    """Hook the storage clients that have been imported. Call it only in a worker."""
    if module := sys.modules.get("botocore.client"):
        hook(module.BaseClient, "_make_api_call", _boto3, for_good)
    if module := sys.modules.get("aiobotocore.client"):
        hook(module.AioBaseClient, "_make_api_call", _s3fs, for_good)
    if module := sys.modules.get("obstore"):
        hook(module, "get", _obstore, for_good)
        for name, value in list(vars(module).items()):
            is_a_request = callable(value) and name.islower() and name not in OBSTORES_KNOWN
            if is_a_request and name[0] != "_":
                hook(module, name, _untracked_hook, for_good)


def _untracked_hook(own: Callable[..., Any]) -> Callable[..., Any]:
    def request(*args: Any, **kwargs: Any) -> Any:
        files.doubt(files.NETWORK)
        return own(*args, **kwargs)

    return request


def _origin(*parts: Any) -> str:
    return xxhash.xxh3_64_hexdigest(repr(parts).encode())


def _is_to_be_kept(remote: RemoteCache, size: int) -> bool:
    return (remote.keeps_bytes or remote.memory is not None) and size <= LARGEST_BYTES


def _s3_wanted(client: Any, operation: str, given: dict[str, Any]) -> WantedObject | None:
    is_a_read = operation in ("GetObject", "HeadObject") and "Key" in given
    if not (is_a_read and given.keys() <= PLAIN_PARAMETERS):
        return None
    request = repr((operation, given.get("Range"), given.get("IfMatch")))
    return WantedObject(
        _origin(client.meta.endpoint_url, given.get("Bucket")), given["Key"], request
    )


def _s3_lister(page_of: Callable[..., Any], given: dict[str, Any]) -> Lister:
    def listed(folder: str) -> Iterator[tuple[str, str]]:
        asked: dict[str, Any] = {
            name: given[name] for name in ("Bucket", "RequestPayer") if name in given
        }
        asked |= {"Prefix": f"{folder}/" if folder else "", "Delimiter": "/"}
        while True:
            page = page_of(**asked)
            yield from ((each["Key"], each["ETag"]) for each in page.get("Contents", ()))
            if not page.get("IsTruncated"):
                return
            asked["ContinuationToken"] = page["NextContinuationToken"]

    return listed


def _s3_head(answer: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in answer.items() if name != "Body"}


def _boto3(own: Callable[..., Any]) -> Callable[..., Any]:
    def call(client: Any, operation: str, given: dict[str, Any]) -> Any:
        from botocore.response import StreamingBody

        if not ((remote := active) and (wanted := _s3_wanted(client, operation, given))):
            return own(client, operation, given)
        if kept := remote.kept(wanted, _s3_lister(client.list_objects_v2, given)):
            answer, data = kept
        else:
            with files.unnoted():
                answer = own(client, operation, given)
            if not _is_to_be_kept(remote, answer.get("ContentLength", 0)):
                remote.fetched(wanted, answer.get("ETag"), None)
                return answer
            data = answer["Body"].read() if "Body" in answer else None
            remote.fetched(wanted, answer.get("ETag"), (_s3_head(answer), data))
        if data is None:
            return answer
        return answer | {"Body": StreamingBody(io.BytesIO(data), len(data))}

    return call


class _AsyncBody(io.BytesIO):
    async def read(self, size: int = -1) -> bytes:  # type: ignore[override]
        return super().read(size)


def _s3fs(own: Callable[..., Any]) -> Callable[..., Any]:
    async def call(client: Any, operation: str, given: dict[str, Any]) -> Any:
        if not ((remote := active) and (wanted := _s3_wanted(client, operation, given))):
            return await own(client, operation, given)
        loop = asyncio.get_running_loop()

        def page_of(**asked: Any) -> Any:
            return asyncio.run_coroutine_threadsafe(client.list_objects_v2(**asked), loop).result()

        # In a thread, since it may wait for a listing, which needs this loop.
        if kept := await asyncio.to_thread(remote.kept, wanted, _s3_lister(page_of, given)):
            answer, data = kept
        else:
            with files.unnoted():
                answer = await own(client, operation, given)
            if not _is_to_be_kept(remote, answer.get("ContentLength", 0)):
                remote.fetched(wanted, answer.get("ETag"), None)
                return answer
            data = await answer["Body"].read() if "Body" in answer else None
            remote.fetched(wanted, answer.get("ETag"), (_s3_head(answer), data))
        return answer if data is None else answer | {"Body": _AsyncBody(data)}

    return call


class _Result(SimpleNamespace):
    """Stands in for obstore's GetResult."""

    def bytes(self) -> Any:
        return sys.modules["obstore"].Bytes(self.data)

    buffer = bytes

    def stream(self, min_chunk_size: int = 0) -> Iterator[Any]:
        return iter([self.bytes()])

    __iter__ = stream


def _obstore(own: Callable[..., Any]) -> Callable[..., Any]:
    def get(store: Any, path: str, *, options: Any = None) -> Any:
        if not (remote := active):
            return own(store, path, options=options)
        if options or type(store).__name__ not in ("S3Store", "GCSStore", "AzureStore"):
            files.doubt(files.NETWORK)
            return own(store, path, options=options)

        def listed(folder: str) -> Iterator[tuple[str, str]]:
            found = sys.modules["obstore"].list_with_delimiter(store, folder or None)
            return ((each["path"], each["e_tag"] or "") for each in found["objects"])

        wanted = WantedObject(_origin(repr(store), store.config.get("endpoint")), path, "get")
        if not (kept := remote.kept(wanted, listed)):
            with files.unnoted():
                result = own(store, path)
            meta = result.meta
            if not _is_to_be_kept(remote, meta["size"]):
                remote.fetched(wanted, meta["e_tag"], None)
                return result
            head = {"meta": meta, "range": result.range, "attributes": result.attributes}
            remote.fetched(wanted, meta["e_tag"], kept := (head, bytes(result.bytes())))
        return _Result(**kept[0], data=kept[1])

    return get
