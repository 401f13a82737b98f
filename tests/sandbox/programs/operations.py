"""python operations.py SEED ROUNDS: random changes to the folders 0, 1, ... and what each gave."""

import errno
import os
import random
import shutil
import stat
import sys
from pathlib import Path


def write(mode):
    def to(path, _other):
        with open(path, mode) as file:
            file.write(f"{mode} {random.random()}\n")

    return to


def listing(path, _other):
    return sorted((each.name, each.is_dir(follow_symlinks=False)) for each in os.scandir(path))


def looked_at(path, _other):
    status = os.lstat(path)
    return stat.S_IFMT(status.st_mode), stat.S_ISREG(status.st_mode) and status.st_size


def from_inside(path, other):
    here = os.getcwd()
    os.chdir(path)
    try:
        Path("b").write_text("from inside")
        return os.path.relpath(os.getcwd(), here), Path("b").read_text(), sorted(os.listdir())
    finally:
        os.chdir(here)


OPERATIONS = {
    **{mode: write(mode) for mode in ("w", "a", "x", "r+")},
    "read": lambda path, _: Path(path).read_text(),
    "list": listing,
    "stat": looked_at,
    "access": lambda path, _: os.access(path, os.R_OK),
    "mkdir": lambda path, _: os.mkdir(path),
    "makedirs": lambda path, _: os.makedirs(path, exist_ok=True),
    "rmdir": lambda path, _: os.rmdir(path),
    "rmtree": lambda path, _: shutil.rmtree(path),
    "unlink": lambda path, _: os.unlink(path),
    "truncate": lambda path, _: os.truncate(path, 3),
    "replace": os.replace,
    "copy": lambda path, other: bool(shutil.copy2(path, other)),
    "symlink": lambda path, other: os.symlink(os.path.abspath(other), path),
    "realpath": lambda path, _: os.path.relpath(os.path.realpath(path, strict=True)),
    "chdir": from_inside,
}


def any_path():
    path = "/".join(random.choices("abcd", k=random.choice((1, 1, 2, 2, 3))))
    spellings = [path, path, f"./{path}", f"../{Path.cwd().name}/{path}", os.path.abspath(path)]
    return random.choice(spellings)


def outcome(name, path, other):
    try:
        return OPERATIONS[name](path, other)
    except OSError as error:  # where two errors apply, either may be reported
        return errno.errorcode.get(error.errno) if name != "replace" else "failed"


def main(seed, rounds):
    top = os.getcwd()
    for number in range(int(rounds)):
        random.seed(f"{seed} {number}")
        os.chdir(f"{top}/{number}")
        for _ in range(40):
            name, path, other = random.choice(list(OPERATIONS)), any_path(), any_path()
            print(f"{number} {name} {path} {other} {outcome(name, path, other)}".replace(top, ""))
        for folder, folders, files in os.walk("."):
            folders.sort()
            print(
                number,
                folder,
                folders,
                [outcome("read", f"{folder}/{f}", 0) for f in sorted(files)],
            )


main(*sys.argv[1:])
