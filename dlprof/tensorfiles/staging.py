"""Copies a file's bytes into tensors on a device, through small buffers on the host."""

import threading
from bisect import bisect_right
from typing import Any

import torch

from dlprof.storage.locations import Location
from dlprof.tensorfiles.reading import CHUNK_BYTES, File, Piece, RemoteFile, allocate, in_threads


def copy_staged(path: Location, targets: list[tuple[int, torch.Tensor]], pin: bool) -> None:
    """Each target is an offset in the file and a tensor of bytes, and they follow each other.

    A thread reads into one of its two buffers while the other is being copied.
    """
    if not targets:
        return
    starts, (last_start, last) = [start for start, _ in targets], targets[-1]
    stream = torch.cuda.current_stream(last.device) if last.is_cuda else None
    is_asynchronous = pin and last.is_cuda
    caller, own = threading.get_ident(), threading.local()

    def staging() -> tuple[torch.Tensor, Any]:
        if is_asynchronous:
            pinned = torch.empty(CHUNK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
            return pinned, torch.cuda.Event()
        return torch.frombuffer(allocate(CHUNK_BYTES), dtype=torch.uint8), None

    def copy(file: File | RemoteFile, piece: Piece) -> None:
        if not hasattr(own, "turns"):
            if stream and threading.get_ident() != caller:
                # A new thread is on GPU 0, and would make a context there. It never goes back.
                torch.cuda.set_device(last.device)
                torch.cuda.set_stream(stream)
            own.turns = [staging(), staging()]
        own.turns.reverse()
        host, copied = own.turns[0]
        if copied:
            copied.synchronize()
        file.read(piece._replace(target=0), memoryview(host.numpy().data))
        begin, end = piece.source, piece.source + piece.size
        # A tensor made under inference mode can be written only under it, and that is by thread.
        with torch.inference_mode(last.is_inference()):
            for start, target in targets[
                bisect_right(starts, begin) - 1 : bisect_right(starts, end - 1)
            ]:
                low, high = max(begin, start), min(end, start + len(target))
                target[low - start : high - start].copy_(
                    host[low - begin : high - begin], is_asynchronous
                )
        if copied:
            copied.record(stream)

    whole = Piece(starts[0], 0, last_start + len(last) - starts[0])
    with torch.cuda.device(last.device.index if stream else -1), in_threads(path, [whole], copy):
        pass
    if stream:
        stream.synchronize()
