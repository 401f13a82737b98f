"""Writes a file whole or not at all, so that a full disk leaves none that is cut off."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which takes the place of `path` if the block succeeds."""
    draft = path.with_name(f".dlprof-{os.getpid()}.draft")
    try:
        yield draft
        os.replace(draft, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)
