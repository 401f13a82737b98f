"""The sections of `dlprof prove`: its answer, the two speeds, and whether the data is the same."""

from collections.abc import Iterator

from dlprof import units
from dlprof.records import group, ratio, schema
from dlprof.records.run import FIX, Run
from dlprof.reports import proof
from dlprof.reports.blocks import Block, Facts, Lead, RunSection, Table


def _proofs(run: Run) -> list[schema.Proof]:
    """`fix` stores a proof too, which its own sections tell."""
    return [] if run.origin is FIX else run.select(schema.Proof)


def answer(run: Run) -> Iterator[Block]:
    for found in _proofs(run):
        is_same = found["sameness"] in ("identical", "equivalent")
        yield Lead(found["message"], is_good=is_same and found["outcome"] == "faster")


PROOF = RunSection("Proof", 185, answer, is_conclusion=True)


def speed(run: Run) -> Iterator[Block]:
    for found in _proofs(run):
        if "proved" in run.header:
            yield Facts(proof.commands(run))
        if found["figures"]:
            yield proof.table(found)
        if facts := list(proof.speed_facts(found)):
            yield Facts(facts)


PROOF_SPEED = RunSection("Speed", 90, speed, is_wide=True)


HEADERS = ("Pair", "First", "A, samples/s", "B, samples/s", "B / A", "Speed of the cores, B / A")


def pairs(run: Run) -> Iterator[Block]:
    turns = run.select(schema.Turn)
    is_by_epochs = all(turn["epoch_samples_per_s"] for turn in turns)
    rows = []
    for number, own in group(turns, lambda turn: turn["pair"]).items():
        if len(own) == 2:
            a, b = sorted(own, key=lambda turn: turn["side"])
            rates = [t["epoch_samples_per_s" if is_by_epochs else "samples_per_s"] for t in (a, b)]
            ratios = ratio(rates[1], rates[0]), ratio(b["core_speed"], a["core_speed"])
            shown = [units.ratio(each) if each else units.UNKNOWN for each in ratios]
            rows.append([str(number + 1), own[0]["side"], *map(units.number, rates), *shown])
    if rows:
        yield Table(HEADERS, rows, left=(0, 1))


PROOF_PAIRS = RunSection("The pairs", 92, pairs, terminal=(), is_wide=True)


def data(run: Run) -> Iterator[Block]:
    for found in _proofs(run):
        yield Facts(list(proof.data_facts(found)))
        yield from proof.example_blocks(run)
        yield Facts([("Note", remark) for remark in found["remarks"]])


PROOF_DATA = RunSection("Data", 91, data)
