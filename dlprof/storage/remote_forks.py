"""Keeps obstore unused in a process that will fork workers.

obstore starts its network threads at its first request. A fork inherits none of them, and its own
first request would wait forever. So while a dataset is built, a helper process makes the requests.
"""

import functools
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar, cast

from dlprof.errors import ConfigError

Method = TypeVar("Method", bound=Callable[..., Any])
AFTER_A_FORK = (
    "A forked worker cannot read URLs once its parent has, because obstore's threads do not "
    "survive a fork. Start the workers with spawn or forkserver (mp_context=spawn)."
)


class _State:
    first_user: int | None = None  # the id of the process in which obstore's threads run
    helper: Callable[[], ProcessPoolExecutor] | None = None


def obstore_for_a_request() -> Any:
    """Return the obstore module, unless a request from this process would hang."""
    import obstore

    _State.first_user = _State.first_user or os.getpid()
    if _State.first_user != os.getpid():
        raise ConfigError(AFTER_A_FORK)
    return obstore


@contextmanager
def requests_in_a_helper() -> Iterator[None]:
    """In the block, run `runs_in_helper` methods in a helper process, forked at the first call."""
    with ExitStack() as stack:

        @functools.cache
        def helper() -> ProcessPoolExecutor:
            context = multiprocessing.get_context("fork")
            return stack.enter_context(ProcessPoolExecutor(1, context, _stop_forwarding))

        stack.callback(_stop_forwarding)
        _State.helper = None if _State.first_user else helper
        yield


def runs_in_helper(method: Method) -> Method:
    """Mark a method to run in the helper process, if any. Its arguments and result must pickle."""

    @functools.wraps(method)
    def call(*args: Any) -> Any:
        return _State.helper().submit(call, *args).result() if _State.helper else method(*args)

    return cast(Method, call)


def _stop_forwarding() -> None:
    _State.helper = None
