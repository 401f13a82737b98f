"""Finds the lines of a training loop that prepare its batch, by following it to the model."""

import ast
import linecache
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

Line = tuple[CodeType, int]
# Models that are not torch's modules are known only by their names, or their results'.
MODEL = re.compile(r"model|net$|network|forward|criterion|loss", re.IGNORECASE)
STEP = re.compile(r"step|train|update|fit|run|epoch|predict|infer", re.IGNORECASE)
RESULT = re.compile(r"^(out(put)?s?|y_?hat)$|logit|pred|loss|grad", re.IGNORECASE)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class _Statement(NamedTuple):
    """A simple statement, or the head of a compound one."""

    lines: range
    reads: set[str]
    writes: set[str]
    calls: set[str]
    yields: bool


class Preparation:
    """Tells whether a stack is on a line that changes the batch before the model sees it."""

    def __init__(self, fetching: Iterable[Line]) -> None:
        """`fetching` has the lines that were running when a batch was fetched."""
        self._fetching = dict(fetching)
        self._model: dict[CodeType, frozenset[int]] = {}

    def saw_the_model(self, stack: Iterable[Line]) -> None:
        for code, line in stack:
            self._model[code] = self._model.get(code, frozenset()) | {line}

    def holds(self, stack: Iterable[Line]) -> bool:
        return any(
            line in preparing_lines(code, self._fetching.get(code), self._model.get(code))
            for code, line in stack
        )


@lru_cache(maxsize=256)
def preparing_lines(code: CodeType, fetch: int | None, model: frozenset[int] | None) -> set[int]:
    """Return the lines whose results reach the model, a `yield`, or the batch's own variables.

    The batch is what line `fetch` assigns, or without one the function's arguments.
    """
    batch, statements = _batch_and_rest(code, fetch)
    derived, candidates, wanted = set(batch), [], set(batch if fetch else ())
    for nth, each in enumerate(statements):
        if each.reads.isdisjoint(derived):
            continue
        if _is_the_model(each, batch, model or frozenset()):
            wanted = wanted.union(*(later.reads for later in statements[nth:]))
            break
        derived |= each.writes
        candidates.append(each)
    lines: set[int] = set()
    is_handed_on = False
    for each in reversed(candidates):
        is_handed_on |= each.yields and fetch is not None  # by a generator around the loader
        if each.writes & wanted or is_handed_on:
            wanted |= each.reads
            lines.update(each.lines)
    return lines


def _is_the_model(statement: _Statement, batch: set[str], model: frozenset[int]) -> bool:
    is_named = any(map(MODEL.search, statement.calls)) or any(map(RESULT.search, statement.writes))
    is_a_step = any(map(STEP.search, statement.calls)) and statement.writes.isdisjoint(batch)
    return is_named or is_a_step or not model.isdisjoint(statement.lines)


def _batch_and_rest(code: CodeType, fetch: int | None) -> tuple[set[str], Sequence[_Statement]]:
    """Return the batch's names, and the statements of the step that follow."""
    nodes = list(ast.walk(_parsed(code.co_filename)))
    if fetch is None:
        own = (e for e in nodes if isinstance(e, FUNCTIONS) and e.name == code.co_name)
        function = next((e for e in own if code.co_firstlineno <= e.lineno), None)
        arguments = set(code.co_varnames[: code.co_argcount]) - {"self"}
        return arguments, list(_flattened(function.body)) if function else []
    loops = [e for e in nodes if isinstance(e, ast.For | ast.While) and fetch in _span(e)]
    statements = list(_flattened(loops[-1:]))  # the walk reaches the innermost last
    for nth, each in enumerate(statements):
        if fetch in each.lines:
            return each.writes, statements[nth + 1 :]
    return set(), []


@lru_cache(maxsize=32)
def _parsed(file: str) -> ast.AST:
    # Without escapes, since Python would warn again of any that are invalid.
    source = re.sub(r"\\.", "__", "".join(linecache.getlines(file)))
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # the file has been edited since it was imported
        return ast.parse("")


def _span(node: ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _flattened(body: Iterable[ast.AST]) -> Iterator[_Statement]:
    for node in body:
        if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            continue
        children = list(ast.iter_child_nodes(node))
        inner = [each for each in children if isinstance(each, ast.stmt | ast.ExceptHandler)]
        if isinstance(node, ast.stmt):
            lines = range(node.lineno, max(node.lineno + 1, inner[0].lineno)) if inner else None
            head = [part for each in children if each not in inner for part in ast.walk(each)]
            yield _statement(node, head, lines or _span(node))
        yield from _flattened(inner)


def _statement(node: ast.stmt, head: list[ast.AST], lines: range) -> _Statement:
    calls = [each.func for each in head if isinstance(each, ast.Call)]
    changed = [each for each in head if isinstance(getattr(each, "ctx", None), ast.Store)]
    if isinstance(node, ast.Expr):  # a method that is called for its effect, such as append()
        changed += [each for each in calls[:1] if isinstance(each, ast.Attribute)]
    is_counted = isinstance(node, ast.For) and ast.unparse(node.iter).startswith("enumerate(")
    writes = [name for name in map(_variable, changed) if name][is_counted:]
    return _Statement(
        lines,
        {each.id for each in head if isinstance(each, ast.Name)},
        set(writes) - {"self"},
        {getattr(each, "attr", None) or getattr(each, "id", "") for each in calls},
        any(isinstance(each, ast.Yield) for each in head),
    )


def _variable(node: ast.AST) -> str | None:
    """Return the variable that `node` is a part of, such as `batch` for `batch["y"].data`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None
