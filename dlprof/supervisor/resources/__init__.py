"""Reads the memory and CPU use of a tree of processes."""
