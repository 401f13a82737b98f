"""Prints to the terminal, never treating users' text as markup or control codes."""

import re
import sys
from typing import TextIO

from rich.console import Console, RenderableType
from rich.text import Text

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
# Into a file or pipe, tables may be this wide before their cells fold.
PIPED_WIDTH = 110


def console(file: TextIO | None = None) -> Console:
    file = file or sys.stdout
    width = None if file.isatty() else PIPED_WIDTH
    return Console(file=file, width=width, markup=False, emoji=False, highlight=False)


def show(renderable: RenderableType) -> None:
    """Print to standard output, without the spaces that pad a table's lines."""
    screen = console()
    with screen.capture() as capture:
        screen.print(renderable, crop=False)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))


def printable(value: object) -> str:
    """Escape control characters, so that text cannot move the cursor or set a colour."""
    return CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(value))


def text(value: object, style: str = "") -> Text:
    return Text(printable(value), style)
