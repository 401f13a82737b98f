"""The machine, software and code that a run was made with."""
