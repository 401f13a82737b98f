"""Checkpoint files: their formats, their readers, and generating them."""

CEILING = "raw"  # the reader that parses nothing, and so shows what the storage can deliver
NO_CACHE = "no"  # the page cache's state for a remote checkpoint, which never passes through it
