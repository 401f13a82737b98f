"""What a tuning run shows in the terminal, and its tuned.yaml."""

import shlex
from collections.abc import Iterator

from omegaconf import OmegaConf
from rich.console import RenderableType

from dlprof import units
from dlprof.config import recipe
from dlprof.records import Record
from dlprof.records.files import drafted
from dlprof.records.run import Run
from dlprof.reports import words
from dlprof.reports.console import labelled, table, text

FILE = "tuned.yaml"
ARGUMENTS = ("num_workers", "prefetch_factor", "persistent_workers", "pin_memory")


def candidates(run: Run) -> Iterator[RenderableType]:
    tried = run.select("candidate")
    if tried:
        yield table(*candidate_rows(tried), left=(0,))
    if reasons := [
        ("Ruled out", f"{name(each)}: {each['ruled_out']}") for each in tried if each["ruled_out"]
    ]:
        yield labelled(reasons)


def candidate_rows(tried: list[Record]) -> tuple[list[str], list[list[str]]]:
    rows = [
        [
            name(each),
            "ruled out" if each["ruled_out"] else words.rate(each),
            *(units.seconds(each[key]) for key in ("epoch_s", "expected_epoch_s")),
            units.size(each["peak_memory_bytes"]),
        ]
        for each in tried
    ]
    return ["Tried", "samples/s", "epoch", "expected", "memory"], rows


def name(candidate: Record) -> str:
    if candidate["label"] != "candidate":
        return str(candidate["label"])
    return " ".join(each.removeprefix("loader.") for each in candidate["overrides"])


def recommendation(run: Run) -> Iterator[RenderableType]:
    for record in run.select("recommendation"):
        yield text(record["message"], "bold green")
        if record["overrides"]:
            yield labelled(how_to_apply(run, record))


def how_to_apply(run: Run, record: Record) -> list[tuple[str, str]]:
    changes, loader = record["changes"], run.header["config"]["loader"]
    changed = {
        key.removeprefix("loader."): v for key, v in changes.items() if key.startswith("loader.")
    }
    arguments = {key: loader[key] for key in ARGUMENTS if loader.get(key) is not None} | changed
    if not arguments["num_workers"]:  # torch refuses these then
        arguments = {k: v for k, v in arguments.items() if k not in ARGUMENTS[1:3]}
    if "mp_context.method" in changes:
        arguments["multiprocessing_context"] = changes["mp_context.method"]
    pasted = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
    rows = [("Paste", f"DataLoader(..., {pasted})"), ("Overrides", shlex.join(record["overrides"]))]
    caveat = (
        "Persistent workers keep their copy of the dataset, so changes to it between epochs do "
        "not reach them."
    )
    return rows + [("Mind", caveat)] * bool(changes.get("loader.persistent_workers"))


def what_if(run: Run) -> Iterator[RenderableType]:
    for record in run.select("what_if"):
        yield labelled([("What if", text(record["message"], "bold")), ("", assumptions(record))])


def assumptions(record: Record) -> str:
    return f"This is an extrapolation. It assumes that {'; '.join(record['assumptions'])}."


def write_experiment(run: Run) -> None:
    """Whole, so that it does not depend on the groups' defaults. The copy is where Hydra looks."""
    for record in run.select("recommendation"):
        config = run.header["config"]
        step_time = config["workload"]["step_time"]
        if (size := record["changes"].get("loader.batch_size")) and not isinstance(step_time, list):
            step_time *= size / config["loader"]["batch_size"]
        workload = {"_target_": "dlprof.workloads.data.Data", "step_time": step_time}
        tuned = recipe.editable(
            config, run.header["links"], record["changes"] | {"workload": workload}
        )
        for key in recipe.withheld_keys(tuned):
            OmegaConf.update(tuned, key, "???")
        content = recipe.as_yaml(tuned, [{f"override /{group}": None} for group in recipe.GROUPS])
        (run.directory / "experiment").mkdir(exist_ok=True)
        for folder in (run.directory, run.directory / "experiment"):
            with drafted(folder / FILE) as draft:
                draft.write_text(content, encoding="utf-8")
