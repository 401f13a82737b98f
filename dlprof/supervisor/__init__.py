"""Starts trials, watches them from outside, writes their records and cleans up."""
