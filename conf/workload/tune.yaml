# Find the loader settings with the shortest epoch, and confirm them.
_target_: dlprof.workloads.tune.Tune
step_time: 0.0       # seconds of emulated compute per batch, or a list of them to repeat
budget_seconds: 180
max_memory: null     # such as 24GB
epochs: 10           # that share the first start-up
search: {}           # further keys: +workload.search.loader.batch_size=[32,64]
