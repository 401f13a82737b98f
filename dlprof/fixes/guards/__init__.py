"""Keeps a fixed loader's data what the script's own loader would have given, for the whole run.

`moves.py` says whether a dataset may go to other workers. `snapshot.py` tells whether it has
changed. Each batch comes with a report (`reports.py`), which `iterator.py` has checked
(`checked.py`) before the loop gets the batch.
"""
