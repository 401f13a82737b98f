# @package _global_
# Real epochs of a mix of multi-view datasets, and of a test set.
defaults:
  - /dataset@parts.scenes: multiview
  - override /dataset: custom
  - override /loader: dynamic

dataset:
  _target_: dlprof.datasets.mixing.Concat
  datasets:
    - _target_: dlprof.datasets.mixing.SamplesPerEpoch
      samples: 64
      seed: ${seed}
      dataset: ${parts.scenes}
    - _target_: dlprof.datasets.mixing.Repeat
      times: 2
      dataset:
        _target_: dlprof.datasets.mixing.SamplesPerEpoch
        samples: 16
        dataset: ${parts.scenes}

test_datasets:
  test:
    _target_: dlprof.datasets.mixing.SamplesPerEpoch
    samples: 72
    dataset: ${parts.scenes}

measure:
  epochs: 2
