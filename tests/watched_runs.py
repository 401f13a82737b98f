"""Runs `dlprof watch` on the programs in watching/programs."""

import os
import subprocess
import sys

from support import TESTS, finish

PROGRAMS = TESTS / "watching" / "programs"


def start(out, *arguments, stdin=subprocess.DEVNULL, **variables):
    return subprocess.Popen(
        [sys.executable, "-m", "dlprof", "watch", "--full", "--out", out, *map(str, arguments)],
        cwd=PROGRAMS,
        env=os.environ | {"DLPROF_TEST_MARK": str(out), "GLOO_SOCKET_IFNAME": "lo"} | variables,
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def watch(out, *arguments, **options):
    return finish(start(out, *arguments, **options), out)


def samples(done):
    return {result["loader"]: result["samples"] for result in done.records("result")}
