# @package _global_
# The standard image pipeline against the fast one.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset.pipeline: standard,fast
