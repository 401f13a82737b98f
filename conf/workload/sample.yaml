# The time of single samples, read in one process in random order.
_target_: dlprof.workloads.sample.Sample
samples: null  # null: until the mean is precise
