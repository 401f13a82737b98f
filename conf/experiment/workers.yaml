# @package _global_
# Worker counts against start methods.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      loader.num_workers: 0,1,2,4
      mp_context: fork,spawn
