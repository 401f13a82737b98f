"""Runs the benchmarks, each in a process of its own: all of them, or those that are named.
Each writes its own table in docs/benchmarks.md."""

import os
import subprocess
import sys
from pathlib import Path

SCRIPTS = Path(__file__).absolute().parent
BENCHMARKS = {
    path.stem.removeprefix("bench_"): path for path in sorted(SCRIPTS.glob("benchmarks/bench_*.py"))
}


def main(names):
    if unknown := set(names) - set(BENCHMARKS):
        sys.exit(f"No benchmark {', '.join(unknown)}. There are: {', '.join(BENCHMARKS)}.")
    paths = [str(SCRIPTS / "pipelines"), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    missed = []
    for name in names or BENCHMARKS:
        print(f"\n{name}", flush=True)
        if subprocess.run([sys.executable, BENCHMARKS[name]], env=environment).returncode:
            missed.append(name)
    sys.exit(f"\nMissed a target: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main(sys.argv[1:])
