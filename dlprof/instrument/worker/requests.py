"""Times network requests in the clients that datasets use. No address or header is kept.

boto3, requests and urllib all go through http.client, and s3fs through aiohttp.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from time import perf_counter_ns
from typing import Any, NamedTuple

from dlprof.instrument.core.guard import safely
from dlprof.instrument.core.hooks import hook


class Request(NamedTuple):
    latency: int | None  # nanoseconds until the answer began, if that is known
    size: int
    made: int = 1  # 0 for the time that it took to connect


class _ThisThread(threading.local):
    began = 0


listeners: list[Callable[[Request], None]] = []  # each is called in the request's own context
_this_thread = _ThisThread()


def watch_requests(undo: ExitStack) -> None:
    """Hook the network clients that the pipeline has already imported."""
    for module, kind, name, wrap in (
        ("http.client", "HTTPConnection", "putrequest", _wrap_putrequest),
        ("http.client", "HTTPConnection", "getresponse", _wrap_getresponse),
        ("urllib3.connection", "HTTPSConnection", "connect", _wrap_call),
        ("aiohttp.client", "ClientSession", "_request", _wrap_async_call),
        ("httpx", "HTTPTransport", "handle_request", _wrap_call),
        ("httpx2", "HTTPTransport", "handle_request", _wrap_call),
    ):
        if hasattr(owner := getattr(sys.modules.get(module), kind, None), name):
            hook(owner, name, wrap, undo)
    if obstore := sys.modules.get("obstore"):
        for name in ("get", "head", "get_range", "get_ranges"):
            hook(obstore, name, _wrap_call, undo)
            getattr(obstore, name).__module__ = "obstore"  # pickle finds it by that


def _report_request(began: int, answer: Any, method: str | None = None) -> None:
    took = perf_counter_ns() - began
    if answer is None:  # it has only connected
        request = Request(took, 0, made=0)
    elif hasattr(answer, "headers"):
        length = str(answer.headers.get("Content-Length", ""))
        request = Request(took, int(length) if length.isdigit() and method != "HEAD" else 0)
    elif hasattr(answer, "range"):  # obstore's, whose body is still to come
        request = Request(took, answer.range[1] - answer.range[0])
    elif isinstance(answer, dict):
        request = Request(took, 0)
    else:
        request = Request(None, sum(map(len, answer)) if type(answer) is list else len(answer))
    for listener in listeners:
        listener(request)


def _wrap_putrequest(own: Callable[..., Any]) -> Callable[..., Any]:
    def putrequest(*args: Any, **kwargs: Any) -> Any:
        _this_thread.began = perf_counter_ns()
        return own(*args, **kwargs)

    return putrequest


def _wrap_getresponse(own: Callable[..., Any]) -> Callable[..., Any]:
    def getresponse(self: Any, *args: Any, **kwargs: Any) -> Any:
        began, _this_thread.began = _this_thread.began or perf_counter_ns(), 0
        answer = own(self, *args, **kwargs)
        safely(_report_request, began, answer, getattr(answer, "_method", None))
        return answer

    return getresponse


def _wrap_call(own: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        began = perf_counter_ns()
        answer = own(*args, **kwargs)
        safely(_report_request, began, answer, getattr(args[-1], "method", None) if args else None)
        return answer

    return call


def _wrap_async_call(own: Callable[..., Any]) -> Callable[..., Any]:
    async def request(*args: Any, **kwargs: Any) -> Any:
        began = perf_counter_ns()
        answer = await own(*args, **kwargs)
        safely(_report_request, began, answer, getattr(answer, "method", None))
        return answer

    return request
