# @package _global_
loader:
  num_workers: 0
