"""Checkpoint files: their formats, their readers, and generating them."""

CEILING = "raw"  # the reader that parses nothing, and so shows what the storage can deliver
