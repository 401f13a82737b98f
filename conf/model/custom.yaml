# Your own module. Add its arguments with +model.NAME=VALUE.
_target_: ???
loss:
  _target_: torch.nn.CrossEntropyLoss
optimizer:
  _target_: torch.optim.SGD
  lr: 0.01
  momentum: 0.9
