"""What a dataset holds: in its objects, and in the classes and modules that the user wrote."""

import re
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from dlprof.probes.search import children, fields, reachable
from dlprof.probes.source import assignments
from dlprof.records import schema
from dlprof.system.code_owners import is_installed, is_library

WAYS_IN = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")


class Holding(NamedTuple):
    owner: type | None  # None for a module's variable
    attribute: str
    value: Any

    @property
    def name(self) -> str:
        return f"{self.owner.__name__}.{self.attribute}" if self.owner else self.attribute


def holdings(roots: list[Any]) -> Iterator[Holding]:
    """An item of a short list or dict goes by the name of that."""
    kinds: dict[type, None] = {}
    modules: dict[int, dict[str, Any]] = {}
    for holder, _ in reachable(roots):
        if type(holder) is FunctionType and not is_library(holder.__code__.co_filename):
            modules[id(holder.__globals__)] = holder.__globals__
        kinds |= dict.fromkeys(type(holder).__mro__)
        for attribute, value in list(fields(holder).items()):
            inner = children(value) if type(value) in (list, tuple, dict) else ()
            for each in (value, *(item for _, item in inner)):
                yield Holding(type(holder), str(attribute), each)
    for kind in kinds:
        module = sys.modules.get(kind.__module__)
        if getattr(module, "__file__", None) and not is_installed(kind):
            modules[id(vars(module))] = vars(module)
            for attribute, value in list(vars(kind).items()):
                yield Holding(kind, attribute, value.__func__ if _is_static(value) else value)
    for variables in modules.values():
        yield from (Holding(None, name, value) for name, value in list(variables.items()))


def names_in_making(held: list[Holding], roots: list[Any]) -> set[str]:
    """Those in the user's functions that the making of a sample leads to, going by their names."""
    functions = [(each.attribute, each.value) for each in held if type(each.value) is FunctionType]
    names = {*WAYS_IN, *(each.__name__ for each in roots if type(each) is FunctionType)}
    while called := [function for name, function in functions if name in names]:
        functions = [(name, function) for name, function in functions if name not in names]
        codes = [function.__code__ for function in called]
        for code in codes:
            codes += [each for each in code.co_consts if type(each) is CodeType]
            names.update(code.co_names)
    return names


def made_at(owner: type | None, attribute: str, like: str = "") -> schema.Frame | None:
    """The line that first sets an attribute. Of several, one that is `like` a pattern."""

    def order(line: schema.Frame) -> tuple[bool, bool]:
        return line["function"] != "__init__", not re.search(like, line["source"])

    return min(assignments(owner, attribute) if owner else [], key=order, default=None)


def _is_static(value: Any) -> bool:
    return type(value) in (staticmethod, classmethod)
