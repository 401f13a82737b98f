# What the dataset, one sample and the source files are. Nothing is timed.
_target_: dlprof.workloads.sample.Overview
