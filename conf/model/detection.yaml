# A small Faster R-CNN with random weights, for dataset=coco.
defaults:
  - resnet18
  - _self_

_target_: torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn
optimizer:
  lr: 0.0001
