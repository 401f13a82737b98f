"""Rewrites the table of kinds in docs/records.md from the types in dlprof/records/schema."""

import re
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

from dlprof.records import KIND_NAMES, schema

PAGE = Path(__file__).parents[1] / "docs" / "records.md"
TABLE = re.compile(r"^\| `kind` \|.*?\n\n", re.MULTILINE | re.DOTALL)
LABELS = ("kind", "trial", "loader")
BATCH_TIMES = get_type_hints(schema.BatchTimes)


def keys_of(kind):
    hints = get_type_hints(kind)
    has_times = BATCH_TIMES.keys() <= hints.keys()
    for key, hint in hints.items():
        if key in LABELS or (has_times and key in BATCH_TIMES):
            continue
        choices = ", ".join(get_args(hint)) if get_origin(hint) is Literal else ""
        yield f"`{key}` ({choices})" if choices else f"`{key}`"
    if has_times:
        yield "and the batch times"


def page():
    rows = [
        f"| `{name}` | {' '.join(kind.__doc__.split())} | {', '.join(keys_of(kind))} |\n"
        for kind, name in KIND_NAMES.items()
    ]
    table = "".join(["| `kind` | What it is | Keys |\n", "|---|---|---|\n", *rows, "\n"])
    return TABLE.sub(lambda _: table, PAGE.read_text(encoding="utf-8"), count=1)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
