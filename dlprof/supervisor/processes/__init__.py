"""Starts, signals and cleans up after processes."""
