"""The built-in checkpoint readers. Each takes a path and a device, and returns tensors."""

from typing import Any

import torch

from dlprof.instrument.loaders.devices import Device
from dlprof.storage.locations import parse_location
from dlprof.storage.remote import RemotePath
from dlprof.tensorfiles.parallel import load_tensors, read_in_background
from dlprof.tensorfiles.reading import ByteRange, copy_staged


def torch_load(path: str, device: str, pin_memory: bool = False, mmap: bool = False) -> Any:
    location = "cpu" if pin_memory else device
    loaded = torch.load(path, map_location=location, weights_only=True, mmap=mmap)
    return _Pinning(device, True, ()).move(loaded) if pin_memory else loaded


def safetensors(path: str, device: str, pin_memory: bool = False, **options: Any) -> Any:
    from safetensors.torch import load_file

    loaded = load_file(path, "cpu" if pin_memory else device, **options)
    return _Pinning(device, True, ()).move(loaded) if pin_memory else loaded


def runai(path: str, device: str) -> dict[str, torch.Tensor]:
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_file(path)
        # Older versions reuse the memory of the tensors that they yield.
        is_kept = "owned" in streamer.stream_file.__code__.co_varnames
        return {
            name: tensor.to(device, copy=not is_kept) for name, tensor in streamer.get_tensors()
        }


def parallel(path: str, device: str, pin_memory: bool = False) -> dict[str, torch.Tensor]:
    return load_tensors(path, device, pin_memory)


def raw(path: str, device: str, pin_memory: bool = False) -> torch.Tensor:
    """Read the file's bytes into fresh memory, unparsed, to show what the storage can deliver."""
    file = parse_location(path)
    file = file.pinned() if isinstance(file, RemotePath) else file
    size = file.stat().st_size
    if torch.device(device).type != "cpu":
        buffer = torch.empty(size, dtype=torch.uint8, device=device)
        copy_staged(file, [(0, buffer)], pin_memory)
        return buffer
    with read_in_background(file, [ByteRange(0, 0, size)]) as memory:
        return torch.frombuffer(memory, dtype=torch.uint8, count=size)


class _Pinning(Device):
    def move(self, value: Any) -> Any:
        return super().move(value.pin_memory() if isinstance(value, torch.Tensor) else value)
