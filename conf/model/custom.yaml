# Your own module. Add its arguments with +model.NAME=VALUE.
_target_: ???
checkpoint: null  # a file of weights
loss:             # null: the model returns its own
  _target_: torch.nn.CrossEntropyLoss
optimizer:
  _target_: torch.optim.SGD
  lr: 0.01
  momentum: 0.9
