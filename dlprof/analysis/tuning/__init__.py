"""Chooses which loader settings to measure next, and judges them. It runs nothing itself."""
