"""Predicts a loader's rate, start-up and memory under other settings, from one probed trial."""
