"""Reads the user's datasets, transforms and batches. Only trial runs may run their code."""
