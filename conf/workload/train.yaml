# Train `model` on the batches.
_target_: dlprof.workloads.model.Train
amp: false       # true, bf16 or fp16
warmup_steps: 3
ceiling: true    # also run on cached batches, to show what a perfect loader would gain
trace_steps: 0   # this many last steps under torch.profiler
