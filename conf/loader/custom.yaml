# Your own function from a dataset to an iterable of batches, or one that builds its own data.
_target_: ???
