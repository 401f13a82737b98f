# @package _global_
defaults:
  - override /workload: overview
