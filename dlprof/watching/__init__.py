"""Runs inside a user's own script: watching its loaders, or borrowing one."""
