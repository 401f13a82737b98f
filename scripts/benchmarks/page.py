"""Writes a benchmark's section of docs/benchmarks.md: its method, machine, figures and targets."""

import ast
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

FOLDER = Path(__file__).absolute().parent
PAGE = FOLDER.parents[1] / "docs" / "benchmarks.md"


def method(name):
    """The first paragraph of its docstring."""
    docstring = ast.get_docstring(ast.parse((FOLDER / f"bench_{name}.py").read_text()))
    return " ".join(docstring.partition("\n\n")[0].split())


def this_machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    return f"{cores}, Python {platform.python_version()}, torch {version('torch')}"


def section(name, machine, rows):
    """Each row is whether its target was met, its result, and that target."""
    lines = [f"## `{name}`", "", f"{method(name)} On {machine}.", ""]
    lines += ["| Result | Target |", "|---|---|"]
    for is_met, result, target in rows:
        cells = (each.replace("|", "/") for each in (result, target))
        lines.append("| {} | {}{} |".format(*cells, "" if is_met else ", **missed**"))
    return "\n".join(lines) + "\n"


def write(name, machine, rows, page=PAGE):
    """Replace that benchmark's section, or add it, and leave the others as they are."""
    new, text = section(name, machine, rows), page.read_text(encoding="utf-8")
    own = re.search(rf"^## `{name}`\n.*?(?=^\n## |\Z)", text, re.MULTILINE | re.DOTALL)
    text = f"{text[: own.start()]}{new}{text[own.end() :]}" if own else f"{text}\n{new}"
    page.write_text(text, encoding="utf-8")
