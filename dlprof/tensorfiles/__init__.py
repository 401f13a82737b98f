"""Checkpoint files: their formats, their readers, and generating them."""
