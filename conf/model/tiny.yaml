# One small convolution, so that training on a CPU is quick.
defaults:
  - resnet18
  - _self_

_target_: dlprof.trial.tiny.tiny
