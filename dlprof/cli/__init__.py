"""The command line: the Hydra app and the subcommands, which are called verbs."""

import sys

from dlprof.errors import NOT_ON_WINDOWS

if sys.platform == "win32":
    sys.exit(NOT_ON_WINDOWS)
