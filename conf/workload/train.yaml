# Train `model` on the batches.
_target_: dlprof.workloads.model.Train
