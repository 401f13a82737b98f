"""Folds a loader's events into records."""
