"""`dlprof watch` on several nodes: each writes a part of its own, and the parts make one run."""

import hashlib
import os
import platform
import re
from pathlib import Path

from dlprof.cli import flags
from dlprof.records.parts import NODES
from dlprof.records.run import run_directories
from dlprof.records.writer import occupied_error

NODE_COUNT = re.compile(r"--(?:nnodes|num[-_](?:machines|nodes))[= ](?!1\b(?!:[2-9]|:1\d))\d")
OWN_NUMBER = re.compile(r"--(?:node|machine)[-_]rank[= ]\S+")
# The variables for a task's number and the task count, if a launcher started `dlprof watch`.
TASKS = (
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PET_NNODES", "PET_NNODES"),
)
REMOTE_LAUNCHERS = ("srun", "mpirun", "mpiexec")
INSIDE = (
    "dlprof: only the tasks that {0} starts on this machine are measured. For all of them, put "
    "watch inside it: {0} ... dlprof watch --out DIR train.py"
)


def is_one_of_many(command: list[str]) -> bool:
    counts = (os.environ.get(count, "1") for number, count in TASKS if number in os.environ)
    is_launched_here = Path(command[0]).name in REMOTE_LAUNCHERS
    has_flag = bool(NODE_COUNT.search(" ".join(command))) and not is_launched_here
    return has_flag or any(count not in ("", "1") for count in counts)


def job() -> str | None:
    """Return an ID that all nodes share in this attempt of a Slurm job, or None outside Slurm."""
    names = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT")
    return ".".join(os.environ.get(name, "0") for name in names) if names[0] in os.environ else None


def folders(out: Path | None, command: list[str]) -> tuple[Path, Path]:
    """Return the run's folder and this node's inside it. Other nodes' parts are no conflict."""
    same = hashlib.sha256(OWN_NUMBER.sub("", " ".join(command)).encode(errors="replace"))
    name = f"job-{os.environ.get('SLURM_JOB_ID') or same.hexdigest()[:8]}"
    directory = (out or Path(flags.OUTPUTS, name)).expanduser().absolute()
    if run_directories(directory) and not (directory / NODES).is_dir():
        raise occupied_error(directory, "--out")
    return directory, directory / NODES / f"{platform.node()}-{os.urandom(3).hex()}"


def advice(command: list[str]) -> list[str]:
    name = Path(command[0]).name
    return [INSIDE.format(name)] if name in REMOTE_LAUNCHERS else []
