"""Keeps a run or sweep as a test fixture: `store_run.py DIR NAME` writes tests/stored/NAME.

Only stats.jsonl is kept, compressed, and without the names of this machine and its folders.
"""

import lzma
import re
import sys
from pathlib import Path

from dlprof.records import STATS_FILE
from dlprof.records.run import read_runs

STORED = Path(__file__).parents[1] / "tests" / "stored"


def anonymous(run):
    text = (run.directory / STATS_FILE).read_text()
    text = text.replace(f'"{run.header["environment"]["host"]}"', '"host"')
    return re.sub(r"(?<![\w.>])/(?!dev/)(?:[\w.=+-]+/)+(?=[\w.-])", "/data/", text)


def store(directory, name):
    for run in read_runs(directory):
        target = STORED / name / run.directory.relative_to(directory)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.with_name(f"{target.name}.jsonl.xz").write_bytes(
            lzma.compress(anonymous(run).encode())
        )


if __name__ == "__main__":
    store(Path(sys.argv[1]), sys.argv[2])
