"""Each useful rewrite in plain PyTorch, for those who would rather not depend on dlprof."""

from collections.abc import Iterator

from dlprof import units
from dlprof.records import schema
from dlprof.records.run import Run
from dlprof.reports.blocks import Block, Code
from dlprof.reports.section import RunSection


def by_hand(run: Run) -> Iterator[Block]:
    told: set[tuple[str | None, str]] = set()
    for fix in run.select(schema.Fix):
        location, code = fix["location"], fix["by_hand"]
        is_useful = fix["kept"] or fix["is_offered"] or "risk" in fix
        if code and is_useful and (location, code) not in told:
            told.add((location, code))
            place = f"{units.short_path(location)}: " if location else ""
            risk = f". First rule out this risk: {fix['risk']}" if "risk" in fix else ""
            yield Code(code, f"{place}{fix['title']}{risk}")


SECTION = RunSection("The same in plain PyTorch", 181, by_hand, ("fix",))
