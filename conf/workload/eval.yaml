# Run `model` without gradients.
defaults:
  - train
  - _self_

_target_: dlprof.workloads.model.Eval
