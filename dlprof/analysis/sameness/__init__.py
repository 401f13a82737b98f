"""Judges whether two recordings hold the same data. `workloads/prove/` decides which to make."""
