defaults:
  - auto
  - _self_

kind: cuda
