defaults:
  - custom
  - _self_

_target_: torchvision.models.resnet18
num_classes: auto  # 1000, or as many as the dataset's `classes` if that is more
