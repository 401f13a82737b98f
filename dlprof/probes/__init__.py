"""Looks inside the processes and threads that make batches."""
