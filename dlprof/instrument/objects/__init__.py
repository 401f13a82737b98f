"""Reads the user's datasets, transforms and batches, without running their code."""
