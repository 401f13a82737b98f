# Your own class or function. Add its arguments with +dataset.NAME=VALUE.
_target_: ???
