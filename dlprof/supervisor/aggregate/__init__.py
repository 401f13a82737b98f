"""Aggregates a loader's events into records."""
