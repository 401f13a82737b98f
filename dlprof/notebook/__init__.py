"""Measures and fixes a loader in the calling process, as from a notebook."""
