# Fetch batches and move them to the device.
_target_: dlprof.workloads.data.Data
step_time: 0.0  # seconds of emulated compute per batch, or a list of them to repeat
