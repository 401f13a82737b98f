"""Runs the benchmarks, each in a process of its own: all of them, or those that are named."""

import subprocess
import sys
from pathlib import Path

BENCHMARKS = {
    path.stem.removeprefix("bench_"): path
    for path in sorted(Path(__file__).parent.glob("bench_*.py"))
}


def main(names):
    if unknown := set(names) - set(BENCHMARKS):
        sys.exit(f"No benchmark {', '.join(unknown)}. There are: {', '.join(BENCHMARKS)}.")
    missed = []
    for name in names or BENCHMARKS:
        print(f"\n{name}", flush=True)
        if subprocess.run([sys.executable, BENCHMARKS[name]]).returncode:
            missed.append(name)
    sys.exit(f"\nMissed a target: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main(sys.argv[1:])
