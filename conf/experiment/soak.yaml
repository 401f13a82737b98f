# @package _global_
# Rounds on the same workers, with the rate and memory of each, so that drift and leaks show.
loader:
  persistent_workers: true
measure:
  epochs: 10        # rounds
  max_batches: 100  # in each
