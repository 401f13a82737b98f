"""Serves the calls in `table.py`, and the user's functions that a plan names."""

import functools
import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch

from dlprof.fixes.cache import codec
from dlprof.fixes.calls import THEN, hooking, keys
from dlprof.fixes.calls.blanks import Blank, Blanks
from dlprof.fixes.calls.keys import Key
from dlprof.fixes.calls.serving import Call, CallStore, active
from dlprof.fixes.calls.table import ROWS, Row, Takes, inputs_of
from dlprof.instrument.core.hooks import Wrap, around
from dlprof.instrument.core.side_table import SideTable

SHORT_TEXT = 512  # is parsed as quickly as it is looked up
ARRAYS = (np.ndarray, torch.Tensor)


class _Origin(NamedTuple):
    chain: str
    blank: Blank | None


lender: ContextVar[Blanks | None] = ContextVar("blanks", default=None)
_origins: SideTable[_Origin] = SideTable()  # of the results that another cached call may take


def hook_rows(names: set[str] | None) -> None:
    """Hook the rows with these names, or all of them."""
    for row in (each for each in ROWS if names is None or each.name in names):
        hooking.route(row.path, _hook_of(row))
    hook_openers(names)


def hook_openers(names: set[str] | None = None) -> None:
    for row in (each for each in ROWS if each.opener and (names is None or each.name in names)):
        hooking.route(f"{row.path.rpartition('.')[0]}.{row.opener}", _note_opening)


@around
def _note_opening(proceed: Callable[..., Any], reader: Any, /, *args: Any, **kwargs: Any) -> Any:
    with suppress(codec.Unstorable):
        source, *rest = (*args, *kwargs.items()) if args else (kwargs.get("source"), kwargs)
        key = Key(keys.WholeFile(source) if hasattr(source, "read") else source, rest)
        if not isinstance(source, str | PurePath) or key.sources.files:
            keys.opened.put(reader, key)
    return proceed(reader, *args, **kwargs)


@functools.cache
def _hook_of(row: Row) -> Wrap:
    @around
    def read(proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (store := active.get()) is None or not args:
            return proceed(*args, **kwargs)
        origin = _origins.get(id(args[0])) if row.takes is Takes.RESULT else None
        chain = f"{origin.chain}{THEN}{row.name}" if origin else row.name
        if not store.wants(chain) or (row.takes is Takes.RESULT and not origin):
            return proceed(*args, **kwargs)
        blanks, blank = lender.get(), origin and origin.blank
        if not (blanks and blank and blanks.is_lent(blank) and not blank.mapping.was_touched()):
            blank = None
        elif keys.form_of(args[0]) != blank.form:  # it has been reshaped in place
            blank.fill()
            blank = None
        try:
            call = _call_of(row, chain, proceed, args, kwargs, blank or None)
        except codec.Unstorable:
            if blank:
                blank.fill()
            return proceed(*args, **kwargs)
        with blanks.paused() if blanks else nullcontext():
            if blank:
                blank.is_consumed = True
            result, lent = _result_of(store, blanks, call, _can_wait(call, blank))
        if blank and any(result is each for each in vars(blank).values()):  # it had nothing to do
            blank.fill()
            return args[0]
        result = blanks.lend(lent) if blanks and lent else result
        first = result[0] if type(result) is tuple and result else result
        if type(first) in ARRAYS and store.is_followed(chain):
            _origins.put(first, _Origin(chain, lent))
        return result

    return read


def _call_of(
    row: Row, chain: str, proceed: Any, args: Any, kwargs: dict[str, Any], blank: Blank | None
) -> Call:
    first, *rest = inputs_of(row, args, kwargs)
    if row.takes is Takes.TEXT and isinstance(first, str | bytes) and len(first) < SHORT_TEXT:
        raise codec.Unstorable("it is quick")
    if row.takes is Takes.FILE and isinstance(first, str | PurePath) and not os.path.isfile(first):
        raise codec.Unstorable("it reads no ordinary file")
    if row.takes is Takes.FILE and (type(first) is int or keys.is_a_path_in_bytes(first)):
        raise codec.Unstorable("its file is named in an unusual way")
    if row.takes is Takes.RESULT:
        first = *keys.form_of(first), blank.digest if blank else keys.digest(first)
    key = Key(first, rest, names_files=row.takes is Takes.FILE)
    if row.takes is Takes.RESULT:
        if key.arrays:  # such as a destination
            raise codec.Unstorable("it is given several arrays")
        key.arrays += [] if blank else args[:1]
    size = args[0].nbytes if row.takes is Takes.RESULT else 0
    later, is_a_reader = args[1:], row.takes in (Takes.FILE, Takes.TEXT)
    if blank:  # the call must not hold on to the dataset's array
        run: Any = lambda: proceed(blank.real, *later, **kwargs)  # noqa: E731
    else:
        run = functools.partial(proceed, *args, **kwargs)
    code = _as_code(row, later, kwargs) if getattr(active.get(), "is_observing", False) else ""
    return Call(chain, key, run, code=code, input_bytes=size, is_a_reader=is_a_reader)


def _can_wait(call: Call, blank: Blank | None) -> bool:
    """Return whether the call would give the same result a little later in its sample."""
    return bool(blank) or (call.is_a_reader and not call.key.reads_an_open_file)


def _result_of(
    store: CallStore, blanks: Blanks | None, call: Call, can_wait: bool
) -> tuple[Any, Blank | None]:
    """Return the result, or a blank in its place if only a stub has to be stored."""
    if not (blanks and can_wait and store.is_followed(call.chain)):
        return store.serve(call), None
    entry, real = store.find(call), None
    if entry and entry.frame:
        return store.result_of(call, entry), None
    if entry:
        kind, facts = entry.facts
    else:
        kind, facts = _stub_of(real := store.make(call))
    if kind and not call.suspect and (site := blanks.site(f"{call.chain} {kind}")):

        def make() -> Any:
            with store.inside():
                return call.run() if real is None else real

        with suppress(OSError):
            blank = Blank(site, facts, make, functools.partial(store.keep, call))
            if not entry and store.may_store(call):
                store.store(call, (kind, facts), None)
            return None, blank
    store.keep(call, real := store.make(call) if entry else real)
    return real, None


def _stub_of(result: Any) -> tuple[str | None, Any]:
    """Return the kind of a large array and what a `Blank` needs of it, or two Nones."""
    if type(result) in ARRAYS and result.nbytes >= codec.LARGE_BYTES:
        with suppress(codec.Unstorable):
            frame = codec.encode(result)
            return f"{result.dtype} {result.ndim}", (
                frame.pickled,
                result.nbytes,
                keys.digest(result),
            )
    return None, None


def _as_code(row: Row, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    if row.inputs:
        return ""
    given = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    text = ", ".join(given).replace("{", "{{").replace("}", "}}")
    function = row.path.replace(":", ".").replace(".core.audio", "").replace("io.image", "io")
    return (
        f"{function}({{}}{f', {text}' if text else ''})"
        if len(text) < 80 and "<" not in text
        else ""
    )


@functools.cache
def function_hook(path: str) -> Wrap:
    """Return the hook that caches the user's function at `module:name`."""

    @around
    def call(proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (store := active.get()) and store.wants(path):
            subject, given = store.subjects.of_call(proceed, args)
            run = functools.partial(proceed, *args, **kwargs)
            name = path.rpartition(":")[2].rpartition(".")[2]
            code = f"{'self.' * (len(given) < len(args))}{name}({{}})"
            return serve_watched(store, path, run, (given, kwargs), [subject], code)
        return proceed(*args, **kwargs)

    return call


def serve_watched(
    store: CallStore,
    chain: str,
    run: Any,
    inputs: Any,
    subjects: list[keys.Subject],
    code: str = "",
) -> Any:
    """Return the result of a call that no table vouches for, and that is watched as it runs."""
    if blanks := lender.get():
        blanks.end_all()
    try:
        key = Key(inputs, ())
        for subject in subjects:
            key.add(subject.checksum())
        if key.stream is not None:
            raise codec.Unstorable("it is given an open file")
    except codec.Unstorable:
        return run()
    call = Call(chain, key, run, subjects=subjects, code=code, inputs=inputs)
    return store.serve(call)
