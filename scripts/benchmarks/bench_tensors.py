"""`parallel` against every other checkpoint reader, at 512 MiB, as the median of 12 loads."""

from importlib.util import find_spec

from dlprof import units
from dlprof.analysis.loads import medians
from dlprof.records import group

from harness import dlprof, finish, folder, show, verdict

OVER_TORCH = {"warm": 5, "cold": 2.5}
LEVEL = 0.95  # "level with" allows for this much noise
READERS = ["torch", "torch_mmap", "safetensors", "parallel", "raw"]
READERS.append("{_target_:known.load_with_pread,format:safetensors,name:safetensors_pread}")
if find_spec("runai_model_streamer"):
    READERS.append("runai")
if find_spec("fastsafetensors"):
    READERS.append(
        "{_target_:known.load_with_fastsafetensors,format:safetensors,name:fastsafetensors}"
    )

if __name__ == "__main__":
    for tensors in (1, 300):
        (storage := folder()).mkdir()
        keys = [
            "begin=512MB",
            "end=512MB",
            f"tensors={tensors}",
            "repeats=12",
            f"dir={storage}",
            f"readers=[{','.join(READERS)}]",
        ]
        (run,) = dlprof("workload=tensor_load", *(f"workload.{key}" for key in keys))
        for cache, cells in group(medians(run.select("load")), lambda cell: cell.cache).items():
            by_reader = {cell.reader: cell for cell in cells}
            ours, label = by_reader["parallel"], f"{tensors} tensors, {cache}:"
            copying = [
                c for c in cells if not c.maps_page_cache and c.reader not in ("parallel", "raw")
            ]
            rival = min(copying, key=lambda cell: cell.ready_s)
            times = [
                f"{c.reader}{'*' if c.maps_page_cache else ''} {units.seconds(c.ready_s)}"
                for c in cells
            ]
            show(f"{label} {', '.join(times)}")
            over_torch = by_reader["torch"].ready_s / ours.ready_s
            verdict(
                over_torch >= OVER_TORCH[cache],
                f"{label} {over_torch:.1f}x torch.load",
                f"{OVER_TORCH[cache]}x",
            )
            over_rival = rival.ready_s / ours.ready_s
            verdict(
                over_rival >= LEVEL,
                f"{label} {over_rival:.2f}x the next reader that copies, {rival.reader}",
                f"{LEVEL}x",
            )
            verdict(ours.ceiling_share >= 0.9, f"{label} {ours.ceiling_share:.0%} of raw", "90%")
            memory = ours.peak_memory_bytes / ours.first["file_bytes"]
            verdict(memory <= 1.1, f"{label} peak memory {memory:.3f}x the file", "1.1x")
    finish()
