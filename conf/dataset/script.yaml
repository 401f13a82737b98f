# @package _global_
# The loader that a training script builds. Training itself does not run.
dataset:
  _target_: dlprof.datasets.script.dataset
  path: null
  module: null     # instead of path, as for python -m
  args: []
  loader: null     # the name of another of its loaders; null: the first that it trains on
  directory: null  # where it runs; null: here
  as_a_rank: null  # whether it finds RANK set, as under torchrun; null: if its file names that
  python: null     # its interpreter; null: dlprof's
  environment: null  # the name under which watch has stored its variables; null: only dlprof's

# The script's settings are the defaults. So is its start method, unless mp_context names one.
loader:
  batch_size: script
  num_workers: script
  prefetch_factor: script
  persistent_workers: script
  pin_memory: script
  shuffle: script
  drop_last: script
  in_order: script
  timeout: script
  sampler: script
  batch_sampler: script
  collate_fn: script
  worker_init_fn: script
  generator: script
  subclass: script  # of DataLoader, where the script uses one; null: a plain DataLoader
