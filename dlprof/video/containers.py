"""Detects a truncated video file from the sizes that its container declares."""

import os
import struct
from typing import BinaryIO

MATROSKA = b"\x1a\x45\xdf\xa3"
MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"moof", b"free", b"wide", b"skip", b"sidx", b"uuid")
MAX_BOXES = 64


def is_truncated(path: str) -> bool:
    with open(path, "rb") as file:
        head = file.read(64)
        if head.startswith(MATROSKA):
            declared = _matroska_end(head)
        elif head.startswith(b"RIFF"):
            declared = int.from_bytes(head[4:8], "little") % 0xFFFFFFFF
        else:
            declared = _mp4_end(file)
        return declared > os.fstat(file.fileno()).st_size


def _mp4_end(file: BinaryIO) -> int:
    end = 0
    for _ in range(MAX_BOXES):
        file.seek(end)
        size, kind, long_size = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\0"))
        size = long_size if size == 1 else size
        if kind not in MP4_BOXES or not 8 <= size < 2**60:
            break
        end += size
    return end


def _matroska_end(head: bytes) -> int:
    """Return the declared size of the header element plus the one segment, or 0 if unknown."""
    end = 0
    for _ in range(2):
        at = end + 4
        width = 9 - int.from_bytes(head[at : at + 1], "big").bit_length()
        unknown = (1 << 7 * width) - 1  # a live recording has no size
        size = int.from_bytes(head[at : at + width], "big") & unknown
        if width > 8 or size == unknown:
            return 0
        end = at + width + size
    return end
