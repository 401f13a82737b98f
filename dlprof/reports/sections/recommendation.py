"""The tuner's answer, and how to apply it."""

import shlex
from collections.abc import Iterator

from dlprof.records import schema
from dlprof.records.run import Run
from dlprof.reports.blocks import (
    Block,
    Facts,
    Lead,
)
from dlprof.reports.section import RunSection

NEED_WORKERS = ("prefetch_factor", "persistent_workers")
ARGUMENTS = ("num_workers", *NEED_WORKERS, "pin_memory")
PERSISTENCE = (
    "Persistent workers keep their copy of the dataset, so changes to it between epochs do not "
    "reach them."
)


def recommendation(run: Run) -> Iterator[Block]:
    for record in run.select(schema.Recommendation):
        yield Lead(record["message"], is_good=record["confirmed"])
        if record["overrides"]:
            yield Facts(_how_to_apply(run, record))


def _how_to_apply(run: Run, record: schema.Recommendation) -> list[tuple[str, str]]:
    changes, loader = record["changes"], run.header["config"]["loader"]
    changed = {
        key.removeprefix("loader."): v for key, v in changes.items() if key.startswith("loader.")
    }
    arguments = {key: loader[key] for key in ARGUMENTS if loader.get(key) is not None} | changed
    if not arguments["num_workers"]:  # torch refuses these then
        arguments = {k: v for k, v in arguments.items() if k not in NEED_WORKERS}
    if "mp_context.method" in changes:
        arguments["multiprocessing_context"] = changes["mp_context.method"]
    pasted = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
    kind = next((each["type"] for each in run.select(schema.Loader)), None)
    name = kind.rpartition(".")[2] if kind and loader.get("subclass") else "DataLoader"
    rows = [("Paste", f"{name}(..., {pasted})"), ("Overrides", shlex.join(record["overrides"]))]
    if changes.get("loader.persistent_workers"):
        rows.append(("Mind", PERSISTENCE))
    return rows


SECTION = RunSection("Recommendation", 180, recommendation, is_conclusion=True)
