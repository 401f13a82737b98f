defaults:
  - auto
  - _self_

kind: mps
