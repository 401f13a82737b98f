"""Installs dlprof from a wheel and from a git URL, and runs the first sweep from another folder."""

import csv
import site
import sys
import sysconfig
import venv
from pathlib import Path

from harness import PIPELINES, execute, finish, folder, verdict

REPOSITORY = PIPELINES.resolve().parents[1]
SWEEP = ["-m", "loader.num_workers=0,1,2,4", "mp_context=fork,spawn"]


def environment_with(requirement):
    """A new environment that borrows this one's packages, to spare a second copy of torch."""
    home = folder()
    venv.create(home, with_pip=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    execute([home / "bin/pip", "install", "--no-deps", requirement])
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    assert (packages / "dlprof/conf/config.yaml").exists()
    return home


if __name__ == "__main__":
    wheels = folder()
    execute(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", wheels, REPOSITORY]
    )
    for label, requirement in {
        "wheel": next(wheels.glob("*.whl")),
        "git URL": f"git+{REPOSITORY.as_uri()}",
    }.items():
        (elsewhere := folder()).mkdir()
        seconds = execute([environment_with(requirement) / "bin/dlprof", *SWEEP], cwd=elsewhere)
        with next(elsewhere.glob("outputs/*/*/results.csv")).open() as file:
            good = sum(
                row["status"] == "ok" and row["steady"] == "True" for row in csv.DictReader(file)
            )
        verdict(good == 8, f"from a {label}: {good} of 8 rows ok and steady, in {seconds:.0f} s")
    finish()
