"""Objects behind URLs, with as much of `Path`'s interface as datasets and checkpoints use."""

import io
import posixpath
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from importlib import import_module
from importlib.util import find_spec
from itertools import chain, islice, pairwise
from pathlib import PurePosixPath
from typing import Any, BinaryIO, NamedTuple, TypeVar
from urllib.parse import unquote

from dlprof.storage.remote_forks import obstore_for_a_request, runs_in_helper
from dlprof.storage.remote_stores import (
    CredentialsError,
    CutOff,
    MissingObject,
    OddKey,
    changed_error,
    explain_error,
    is_unsigned,
    list_with_botocore,
    store_for,
)

T = TypeVar("T")

# obstore resumes an object that is cut off, but not a page of a listing, nor one without an ETag.
ATTEMPTS_WHEN_CUT_OFF = 3
PAGE_OBJECTS = 1000
BUFFER_BYTES = 1 << 18  # enough for most checkpoints' headers
STREAM_BYTES = 1 << 18  # few enough steps for the GIL, each small enough for the CPU's cache
# These hosts have the bucket as the first part of the path.
_HOST_OF_BUCKETS = (
    r"https://(?:s3\.[^/]*amazonaws\.com|[^/]*\.(?:r2\.cloudflarestorage\.com|core\.windows\.net))"
)
_BUCKET_AND_KEY = re.compile(rf"({_HOST_OF_BUCKETS}/[^/]+|\w+://[^/]*)/?(.*)", re.DOTALL)

# The sorted URLs below each folder that is `cached_listing`.
_listings: dict[str, list[str]] = {}


class ObjectVersion(NamedTuple):
    st_size: int
    etag: str | None


@dataclass(frozen=True, order=True)
class RemotePath:
    """The URL of an object or a folder in object storage or on a web server, read with obstore."""

    url: str  # with no slash at its end
    version: ObjectVersion | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return self.url

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Probes instrument only the modules that a spawned worker has imported when it starts.
        import_module("obstore")
        self.__dict__.update(state)

    def __truediv__(self, name: str) -> "RemotePath":
        bucket, key = self._parts
        path = posixpath.normpath("/" + f"{key}/{name}".lstrip("/"))
        return RemotePath(bucket + path.rstrip("/"))

    @property
    def bucket(self) -> str:
        return self._parts[0]

    @property
    def scheme(self) -> str:
        return self.url.partition(":")[0]

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "RemotePath":
        return self / ".."

    def stat(self) -> ObjectVersion:
        return self.version or self._head()

    def pinned(self) -> "RemotePath":
        """Return a path tied to the current version. Reading a range of a later one raises."""
        return RemotePath(self.url, self.stat())

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self) -> bool:
        if (listing := self._listing) is not None:
            at = bisect_left(listing, self.url)
            return listing[at : at + 1] == [self.url]
        try:
            return self.url != self.bucket and bool(self.stat())
        except MissingObject:
            return False

    def is_dir(self) -> bool:
        # An object is asked for first, since one may be allowed to read it but not to list.
        return not self.is_file() and bool(self.urls_below(1))

    @runs_in_helper
    def iterdir(self) -> list["RemotePath"]:
        """Return the objects directly in this folder, leaving out sub-folders."""
        try:
            found = self._ask(lambda obstore, *place: obstore.list_with_delimiter(*place))
        except OddKey as error:
            found = {"objects": self._list_around(error, is_flat=True)}
        return list(map(RemotePath, self._urls(found["objects"])))

    def glob(self, pattern: str) -> list["RemotePath"]:
        """Return the objects that match `pattern`. Only its last part may have wildcards."""
        folder, _, names = pattern.rpartition("/")
        return [file for file in (self / folder).iterdir() if fnmatchcase(file.name, names)]

    def urls_below(self, most: int | None = None) -> list[str]:
        """Return the URLs of up to `most` objects in this folder and its sub-folders."""
        if (listing := self._listing) is not None:
            after_slash = chr(ord("/") + 1)
            start, end = (bisect_left(listing, self.url + mark) for mark in ("/", after_slash))
            return listing[start:end][:most]
        return self._list(most)

    @runs_in_helper
    def _head(self) -> ObjectVersion:
        return _version(self._ask(lambda obstore, *place: obstore.head(*place)))

    @runs_in_helper
    def _list(self, most: int | None) -> list[str]:
        try:
            return list(islice(self._urls(self._list_by_pages()), most))
        except OddKey as error:
            return list(islice(self._urls(self._list_around(error, is_flat=False)), most))

    def _list_around(self, error: OddKey, is_flat: bool) -> Iterator[dict[str, Any]]:
        if not (self.scheme.startswith("s3") and find_spec("botocore")):
            raise error
        return list_with_botocore(*self._parts, is_flat)

    def _list_by_pages(self) -> Iterator[dict[str, Any]]:
        pages, last_key = None, None

        def next_page(obstore: Any, store: Any, key: str) -> Any:
            nonlocal pages
            if pages is None:
                pages = obstore.list(store, key, offset=last_key, chunk_size=PAGE_OBJECTS)
            try:
                return next(pages, None)
            except Exception:
                pages = None  # another attempt goes on from the last key
                raise

        try:
            while page := self._ask(next_page):
                last_key = page[-1]["path"]
                yield from page
        except MissingObject:  # how some servers say that a folder is empty
            return

    @runs_in_helper
    def read_bytes(self, check_size: Callable[[int], None] | None = None) -> bytes:
        def fetch(obstore: Any, store: Any, key: str) -> bytes:
            answer = obstore.get(store, key)
            if check_size:
                check_size(answer.meta["size"])
            return bytes(answer.bytes())

        return self._ask(fetch)

    def read_into(self, buffer: memoryview, start: int) -> None:
        """Fill the buffer with the object's bytes from `start` on, in one request."""
        import numpy as np  # here, since even --help imports this module

        version, target = self.stat(), np.frombuffer(buffer, np.uint8)
        options: dict[str, Any] = {"range": (start, start + len(target))}
        if version.etag and not version.etag.startswith("W/"):  # a weak one never matches
            options["if_match"] = version.etag

        def fetch(obstore: Any, store: Any, key: str) -> bool:
            answer, filled = obstore.get(store, key, options=options), 0
            if _version(answer.meta) != version:  # not every server heeds if_match
                return False
            for chunk in answer.stream(min_chunk_size=STREAM_BYTES):
                # Through numpy, which lets other threads run while it copies.
                target[filled : filled + len(chunk)] = np.frombuffer(chunk, np.uint8)
                filled += len(chunk)
            return filled == len(target)

        if not self._ask(fetch):
            raise changed_error(self.url)

    def open(self, mode: str = "rb") -> BinaryIO:
        """Return a seekable file that fetches only what is read."""
        if mode != "rb":
            raise ValueError(f"{self} opens only as 'rb'")
        return io.BufferedReader(_RangeReader(self.pinned()), BUFFER_BYTES)

    @property
    def _parts(self) -> tuple[str, str]:
        match = _BUCKET_AND_KEY.fullmatch(self.url)
        assert match, self.url
        return match[1], match[2]

    @property
    def _listing(self) -> list[str] | None:
        covering = (urls for root, urls in _listings.items() if f"{self.url}/".startswith(root))
        return next(covering, None)

    def _urls(self, objects: Iterable[dict[str, Any]]) -> Iterator[str]:
        """Leave out the empty objects that mark folders. obstore drops the slash that ends their
        keys, so they are known by what follows them, or by their lack of a suffix."""
        bucket, own = self._parts
        for each, following in pairwise(chain(objects, [{"path": ""}])):
            key = each["path"]
            is_a_folder = key == own or following["path"].startswith(f"{key}/")
            if each["size"] or not (is_a_folder or "." not in key.rpartition("/")[2]):
                yield f"{bucket}/{key}"

    def _ask(self, request: Callable[[Any, Any, str], T]) -> T:
        """Return `request(obstore, store, key)`. Retry if it is cut off, and explain errors."""
        obstore, (bucket, key) = obstore_for_a_request(), self._parts
        key = unquote(key) if bucket.startswith("http") else key
        for _ in range(ATTEMPTS_WHEN_CUT_OFF):
            try:
                return request(obstore, store_for(bucket), key)
            except Exception as error:
                if not _is_store_error(error):
                    raise
                failure = explain_error(self.url, error, is_unsigned(bucket))
            if not isinstance(failure, CutOff):
                break
        raise failure  # outside `except`, so no traceback shows the original's secrets


@contextmanager
def cached_listing(folder: object) -> Iterator[None]:
    """List a remote folder once, and answer `is_file` and `urls_below` from that listing inside the
    block. This saves a request for each file. For a local folder, do nothing."""
    if not isinstance(folder, RemotePath):
        yield
        return
    _listings[f"{folder}/"] = sorted(folder.urls_below())
    try:
        yield
    finally:
        _listings.pop(f"{folder}/", None)


def _is_store_error(error: Exception) -> bool:
    is_obstores = any(kind.__name__ == "BaseError" for kind in type(error).__mro__)
    is_plain = type(error) in (FileNotFoundError, OSError, ValueError)  # obstore raises these too
    return is_obstores or is_plain or isinstance(error, CredentialsError)


def _version(meta: dict[str, Any]) -> ObjectVersion:
    return ObjectVersion(meta["size"], meta["e_tag"])


class _RangeReader(io.RawIOBase):
    def __init__(self, path: RemotePath) -> None:
        self._path, self._size, self._position = path, path.stat().st_size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        self._position = max(0, origin + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._size - self._position))
        if count:
            self._path.read_into(memoryview(buffer)[:count], self._position)
        self._position += count
        return count

    def readall(self) -> bytes:
        return self.read(max(0, self._size - self._position)) or b""
