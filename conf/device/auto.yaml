_target_: dlprof.device.DeviceChoice
kind: auto              # the first of cuda, mps and cpu that is there
non_blocking: true
skip_keys: []           # keys of a batch that stay on the host
tf32: null              # null: torch's defaults
cudnn_benchmark: false
