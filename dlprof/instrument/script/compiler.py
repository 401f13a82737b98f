"""Keeps torch.compile out of the hooks, which a compiled function reaches if it fetches batches."""

from torch._dynamo import trace_rules

from dlprof.system.code_owners import INSTRUMENT, PACKAGE

# Not `stages.py`: a script may use `dlprof.stage` in code that it compiles.
HOOKS = (INSTRUMENT, PACKAGE / "wire", PACKAGE / "trial")


def attach() -> None:
    """Make torch.compile skip dlprof's hooks, as it skips the DataLoader that they are in."""
    files = [file for folder in HOOKS for file in folder.rglob("*.py")]
    trace_rules.SKIP_DIRS += [str(file) for file in files if file.name != "stages.py"]
    trace_rules._recompile_re()
