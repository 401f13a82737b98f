"""Finds what a dataset's samples depend on, and whether any of that has changed."""
