# @package _global_
# A video dataset from every side. Each step is a file in the video_profile group.
defaults:
  - override /dataset: multicam

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      +video_profile: overview,sample_native,sample_376x512,sample_360x640,workers_0,workers_1,workers_2,workers_4
