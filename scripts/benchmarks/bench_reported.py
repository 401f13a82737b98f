"""Faults that a model rebuilt from public bug reports without a look at dlprof, each watched for
6 s, and healthy pipelines on real libraries. The faulty lines are model-labelled. A fault is
named if a warning's `location` is in a marked statement, and its gain is compared with the
repaired twin's own timer.

Arguments name some rounds or classes, or `healthy`.
"""

import ast
import json
import subprocess
import sys
from pathlib import Path

from dlprof.records.run import read_runs

from harness import PIPELINES, finish, folder, show, verdict

REPORTED = PIPELINES / "reported"
ROUNDS = sorted(path.stem for path in REPORTED.glob("round*.py"))
SHORT_S, LONG_S = 6, 60
MARK = "# the fault"
FIRST, WITHIN = 2, 1.5
_prepared = set()


def pipelines(module):
    tree = ast.parse((REPORTED / f"{module}.py").read_text())
    classes = (node for node in tree.body if isinstance(node, ast.ClassDef))
    return [node.name for node in classes if "Pipeline" in map(ast.unparse, node.bases)]


def faulty_lines(module):
    """Those of the innermost statement around each mark, with its body."""
    text = (REPORTED / f"{module}.py").read_text()
    statements = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.stmt)]
    spans = [range(node.lineno, node.end_lineno + 1) for node in statements]
    marks = [number for number, line in enumerate(text.splitlines(), 1) if MARK in line]
    own = (min((span for span in spans if mark in span), key=len) for mark in marks)
    return {f"{module}.py:{number}" for span in own for number in span}


def watch(module, name, twin, seconds=SHORT_S):
    """The findings of at least a warning, and the script's own rate."""
    script = [REPORTED / "train.py", module, name, twin, str(seconds)]
    if (module, name) not in _prepared:  # or making its data would count as its set-up
        _prepared.add((module, name))
        subprocess.run([sys.executable, *script[:-1], "0"], capture_output=True, check=True)
    command = [sys.executable, "-m", "dlprof", "watch", "--out", out := folder(), *script]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{name} failed:\n{done.stderr}")
    figures = next(line for line in done.stdout.splitlines() if line.startswith("{"))
    warnings = [each for each in read_runs(out)[0].select("finding") if each["severity"] != "info"]
    return warnings, json.loads(figures)["steps_per_s"]


def told(findings):
    return ", ".join(f"{each['code']} at {each['location']}" for each in findings) or "no warning"


def score(module, names):
    named = hits = 0
    for name in names:
        found, slow = watch(module, name, "broken")
        left, quick = watch(module, name, "fixed")
        right = (e for e in found[:FIRST] if Path(e["location"] or "").name in faulty_lines(module))
        finding, true = next(right, None), quick / slow
        # Only a cost in every batch shows in the steps of the script's timer.
        gain = finding and finding["code"] != "slow_start" and finding["speedup"]
        is_hit = bool(finding) and (not gain or 1 / WITHIN <= gain / true <= WITHIN)
        named, hits = named + bool(finding), hits + is_hit
        promised = f", {gain:.1f}x foreseen" if gain else ""
        show(
            f"{'hit ' if is_hit else 'miss'} {name}: {told(found)}; {true:.1f}x faster"
            f"{promised}; on its twin: {told(left)}"
        )
    verdict(
        hits >= 0.8 * len(names),
        f"{module}: of {len(names)}, {named} among the first {FIRST} findings, and {hits} with a gain within {WITHIN}x",
        "80%",
    )


def check_healthy(names):
    for seconds in (SHORT_S, LONG_S):
        raised = 0
        for name in names:
            found, _ = watch("healthy", name, "fixed", seconds)
            raised += len(found)
            show(f"{name}: {told(found)}")
        verdict(
            not raised, f"{raised} warnings on {len(names)} healthy runs of {seconds} s", "none"
        )


def main(wanted):
    for module in (*ROUNDS, "healthy"):
        names = [name for name in pipelines(module) if not wanted or {module, name} & set(wanted)]
        if names and module == "healthy":
            check_healthy(names)
        elif names:
            score(module, names)
    finish()


if __name__ == "__main__":
    main(sys.argv[1:])
