# @package _global_
# Every installed decoder with every way of resizing, inside a DataLoader.
defaults:
  - override /dataset: video_folder

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset.decoder: ${installed_decoders:}
      dataset.resize: after_float,after,decoder
