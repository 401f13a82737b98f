# @package _global_
defaults:
  - override /workload: sample

dataset:
  resolution: native
