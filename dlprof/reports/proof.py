"""Renders the result of `dlprof prove` as blocks, Markdown or JSON."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from PIL import Image

from dlprof import units
from dlprof.analysis.sameness.recorded import Example
from dlprof.errors import first_line
from dlprof.records import Json, schema
from dlprof.records.run import Run
from dlprof.records.writer import atomic_path
from dlprof.reports import comparison, words
from dlprof.reports.blocks import Block, Facts, Pictures, Sentence, Table

PICTURE_FILES = ("sample_a.png", "sample_b.png", "sample_difference.png")
LARGEST_PICTURE = 1024
HOLDS_SAMPLES = (
    "These results hold a sample of your data, on the page and in its folder. To leave it out, "
    "use --no-samples."
)


def example_record(example: Example) -> schema.Example:
    pictures = dict(zip(example.pictures, PICTURE_FILES, strict=False))
    return {"kind": "example", "a": example.a, "b": example.b, "pictures": pictures}


def write_pictures(directory: Path, example: Example) -> None:
    for pixels, name in zip(example.pictures.values(), PICTURE_FILES, strict=False):
        image = Image.fromarray(pixels)
        image.thumbnail((LARGEST_PICTURE, LARGEST_PICTURE))
        with atomic_path(directory / name) as draft:
            image.save(draft, "PNG")


def commands(run: Run) -> list[tuple[str, str]]:
    return list(zip("AB", run.header["proved"], strict=True))


def speed_facts(proof: schema.Proof) -> Iterator[tuple[str, str]]:
    pairs = units.count(proof["pairs"], "pair")
    if proof["outcome"] != "undecided":
        yield "Speed", f"{proof['outcome']}, from {pairs} of runs."
    elif proof["needed_s"]:
        smallest = proof["smallest_change"]
        reach = f"could have shown a change of {units.percent(smallest)}, and no smaller one"
        if not smallest:
            seeming = units.ratio(proof["speedup"] or 1)
            reach = f"gave B {seeming} times A's speed, but cannot tell that from noise"
        budget = f"--budget {math.ceil(proof['needed_s'] / 60)}m"
        yield "Speed", f"undecided: {pairs} of runs {reach}. {budget} would probably settle it."


def table(proof: schema.Proof) -> Table:
    """Return the table of A against B. One pair of runs shows no noise, so it gets no intervals."""
    whole = comparison.table(proof["figures"])
    if proof["pairs"] > 1:
        return whole
    return Table(whole.headers[:4], [row[:4] for row in whole.rows])


def data_facts(proof: schema.Proof) -> Iterator[tuple[str, str]]:
    difference = proof["difference"]
    said = difference["message"] if difference else proof["reason"]
    yield (
        "Data",
        f"{proof['sameness']}. {said or 'The same batches in the same order, bit for bit.'}",
    )
    if difference and difference["field"] is None:
        yield "Loader", difference["loader"]
    if not difference or difference["field"] is None:
        return
    place = {"rank": difference["rank"] or None} | {
        "epoch": difference["epoch"],
        "batch": difference["batch"],
        "sample": difference["sample"],
    }
    where = ", ".join(f"{name} {number}" for name, number in place.items() if number is not None)
    label = "Worst at" if proof["sameness"] == "close" else "First at"
    yield label, f"{difference['loader']}, {where}, {difference['field']}"
    ours = _tensor_type(difference["dtype_a"], difference["shape_a"])
    theirs = _tensor_type(difference["dtype_b"], difference["shape_b"])
    yield "Type", f"{ours} in both" if ours == theirs else f"{ours} in A, {theirs} in B"
    if difference["mean_error"] is not None:
        unit = " grey levels" if difference["is_in_grey_levels"] else ""
        mean, largest = difference["mean_error"], difference["largest_error"]
        yield "Error", f"mean {units.number(mean)}, largest {units.number(largest)}{unit}"


def _tensor_type(dtype: str | None, shape: list[int] | None) -> str:
    return f"{dtype} {shape}" if shape else dtype or "absent"


def example_blocks(run: Run) -> Iterator[Block]:
    for example in run.select(schema.Example):
        if example["pictures"]:
            yield Pictures(dict(_stored_pictures(run, example)))
        else:
            yield Facts([("A has", example["a"]), ("B has", example["b"])])
        yield Sentence(HOLDS_SAMPLES, "caution")


def _stored_pictures(run: Run, example: schema.Example) -> Iterator[tuple[str, bytes]]:
    """Yield each caption and PNG. Read only dlprof's own file names, and skip deleted files."""
    for caption, name in zip(example["pictures"], PICTURE_FILES, strict=False):
        with suppress(OSError):
            yield caption, (run.directory / name).read_bytes()


def as_data(run: Run) -> Json:
    """Return the proof as JSON, without any values from the user's data."""
    found = next(iter(run.select(schema.Proof)), None)
    ending = {"status": run.summary["status"], "error": run.summary["error"]}
    return {**(found or {}), **ending, "commands": run.header["proved"]}


def as_markdown(run: Run) -> str:
    """Return the proof as Markdown, without any values from the user's data."""
    lines, facts = [], commands(run)
    for proof in run.select(schema.Proof):
        lines += [f"**{words.markdown(proof['message'])}**", ""]
        lines += comparison.markdown_table(proof["figures"]) if proof["pairs"] > 1 else []
        facts += [*speed_facts(proof), *data_facts(proof)]
        facts += [("Note", remark) for remark in proof["remarks"]]
    if run.summary["status"] != "ok":
        failure = first_line(run.summary["error"]) or "The proof was interrupted."
        lines[:0] = [f"**{words.markdown(failure)}**", ""]
    return "\n".join(lines + comparison.markdown_list(facts))
