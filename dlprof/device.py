"""The target of the `device` group. It can be checked without importing torch."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from dlprof.instrument.loaders.devices import Device


@dataclass(frozen=True)
class DeviceChoice:
    """The device that batches are moved to, and how they are moved."""

    kind: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    non_blocking: bool = True
    skip_keys: list[str] | tuple[()] = ()
    tf32: bool | None = None
    cudnn_benchmark: bool = False

    def open(self, index: int = 0) -> "Device":
        from dlprof.instrument.loaders.devices import open_device

        return open_device(**asdict(self), index=index)
