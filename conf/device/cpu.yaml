defaults:
  - auto
  - _self_

kind: cpu
