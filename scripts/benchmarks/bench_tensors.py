"""`parallel` against every other checkpoint reader, at 512 MiB, all in one run."""

from importlib.util import find_spec

from dlprof import units
from dlprof.analysis.loads import medians
from dlprof.records import group

from harness import dlprof, finish, folder, show, verdict

OVER_TORCH = {"warm": 5, "cold": 2.5}
LEVEL = 0.95  # "level with" allows for this much noise
READERS = ["torch", "torch_mmap", "safetensors", "parallel", "raw"]
READERS.append("{_target_:known.load_with_pread,format:safetensors,name:safetensors_pread}")
READERS += ["runai"] * bool(find_spec("runai_model_streamer"))
READERS += [
    "{_target_:known.load_with_fastsafetensors,format:safetensors,name:fastsafetensors}"
] * bool(find_spec("fastsafetensors"))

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
        for cache, cells in group(medians(run.select("load")), "cache").items():
            ready = {cell["reader"]: cell["ready_s"] for cell in cells}
            ours = next(cell for cell in cells if cell["reader"] == "parallel")
            rival = min(
                (
                    c
                    for c in cells
                    if not c["maps_page_cache"] and c["reader"] not in ("parallel", "raw")
                ),
                key=lambda c: c["ready_s"],
            )
            label = f"{tensors} tensors, {cache}:"
            show(
                f"{label} "
                + ", ".join(
                    f"{c['reader']}{'*' * c['maps_page_cache']} {units.seconds(c['ready_s'])}"
                    for c in cells
                )
            )
            verdict(
                ready["torch"] / ours["ready_s"] >= OVER_TORCH[cache],
                f"{label} {ready['torch'] / ours['ready_s']:.1f}x torch.load",
            )
            verdict(
                rival["ready_s"] / ours["ready_s"] >= LEVEL,
                f"{label} {rival['ready_s'] / ours['ready_s']:.2f}x the next reader that copies, {rival['reader']}",
            )
            verdict(ours["ceiling_share"] >= 0.9, f"{label} {ours['ceiling_share']:.0%} of raw")
            verdict(
                ours["peak_memory_bytes"] <= 1.1 * ours["file_bytes"],
                f"{label} peak memory {ours['peak_memory_bytes'] / ours['file_bytes']:.3f}x the file",
            )
    finish()
