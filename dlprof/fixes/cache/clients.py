"""Hooks in boto3, s3fs and obstore that put a dataset's reads through the cache of objects."""

import asyncio
import io
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import xxhash

from dlprof.fixes.cache import objects
from dlprof.fixes.cache.objects import Lister, Objects, Wanted
from dlprof.fixes.runtime import files
from dlprof.probes.hooks import for_good, hook

LARGEST_BYTES = 256 << 20
# With any other, such as a version or a key to decrypt with, a request is left alone.
PLAIN_PARAMETERS = {"Bucket", "Key", "Range", "IfMatch", "RequestPayer"}
OBSTORES_KNOWN = ("get", "parse_scheme")


def listen() -> None:
    """Only ever in a worker."""
    if module := sys.modules.get("botocore.client"):
        hook(module.BaseClient, "_make_api_call", _boto3, for_good)
    if module := sys.modules.get("aiobotocore.client"):
        hook(module.AioBaseClient, "_make_api_call", _s3fs, for_good)
    if module := sys.modules.get("obstore"):
        hook(module, "get", _obstore, for_good)
        for name, value in list(vars(module).items()):
            is_a_request = callable(value) and name.islower() and name not in OBSTORES_KNOWN
            if is_a_request and name[0] != "_":
                hook(module, name, _doubted, for_good)


def _doubted(own: Callable[..., Any]) -> Callable[..., Any]:
    def request(*args: Any, **kwargs: Any) -> Any:
        files.doubt(files.NETWORK)
        return own(*args, **kwargs)

    return request


def _origin(*parts: Any) -> str:
    return xxhash.xxh3_64_hexdigest(repr(parts).encode())


def _is_to_be_kept(remote: Objects, size: int) -> bool:
    return (remote.keeps_bytes or remote.memory is not None) and size <= LARGEST_BYTES


def _s3_wanted(client: Any, operation: str, given: dict[str, Any]) -> Wanted | None:
    is_a_read = operation in ("GetObject", "HeadObject") and "Key" in given
    if not (is_a_read and given.keys() <= PLAIN_PARAMETERS):
        return None
    request = repr((operation, given.get("Range"), given.get("IfMatch")))
    return Wanted(_origin(client.meta.endpoint_url, given.get("Bucket")), given["Key"], request)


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
    kept = {name: value for name, value in answer.items() if name != "Body"}
    return kept | {"ResponseMetadata": {"HTTPStatusCode": 200, "HTTPHeaders": {}}}


def _boto3(own: Callable[..., Any]) -> Callable[..., Any]:
    def call(client: Any, operation: str, given: dict[str, Any]) -> Any:
        from botocore.response import StreamingBody

        if not ((remote := objects.active) and (wanted := _s3_wanted(client, operation, given))):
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
        if not ((remote := objects.active) and (wanted := _s3_wanted(client, operation, given))):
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
    """As obstore's GetResult."""

    def bytes(self) -> Any:
        return sys.modules["obstore"].Bytes(self.data)

    buffer = bytes

    def stream(self, min_chunk_size: int = 0) -> Iterator[Any]:
        return iter([self.bytes()])

    __iter__ = stream


def _obstore(own: Callable[..., Any]) -> Callable[..., Any]:
    def get(store: Any, path: str, *, options: Any = None) -> Any:
        if not (remote := objects.active):
            return own(store, path, options=options)
        if options or type(store).__name__ not in ("S3Store", "GCSStore", "AzureStore"):
            files.doubt(files.NETWORK)
            return own(store, path, options=options)

        def listed(folder: str) -> Iterator[tuple[str, str]]:
            found = sys.modules["obstore"].list_with_delimiter(store, folder or None)
            return ((each["path"], each["e_tag"] or "") for each in found["objects"])

        wanted = Wanted(_origin(repr(store), store.config.get("endpoint")), path, "get")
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
