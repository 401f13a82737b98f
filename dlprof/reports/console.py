"""The terminal, on which users' text is only ever text."""

import re
import sys
from collections.abc import Iterable
from typing import Any, TextIO

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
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
        screen.print(renderable)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))


def printable(value: object) -> str:
    """Control characters are spelled out, so that nothing can move the cursor or set a colour."""
    return CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(value))


def text(value: object, style: str = "") -> Text:
    return Text(printable(value), style)


def table(
    headers: Iterable[str], rows: Iterable[Iterable[Any]], left: Iterable[int] = (0,)
) -> Table:
    """Columns are numbers, aligned right and never folded, apart from those in `left`."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for nth, header in enumerate(headers):
        is_text = nth in left
        result.add_column(text(header), justify="left" if is_text else "right", overflow="fold")
    for row in rows:
        result.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))
    return result


def labelled(rows: Iterable[tuple[str, Any]]) -> Table:
    result = Table.grid(padding=(0, 2))
    result.add_column(style="bold", no_wrap=True)
    result.add_column(overflow="fold")
    for label, value in rows:
        result.add_row(text(label), value if isinstance(value, Text) else text(value))
    return result


def shortened(rows: list[list[Any]], most: int) -> list[list[Any]]:
    return rows if len(rows) <= most else [*rows[: most - 3], ["..."], *rows[-2:]]


def spaced(parts: Iterable[RenderableType | None]) -> Group:
    return Group(*(line for part in parts if part is not None for line in ("", part)))
