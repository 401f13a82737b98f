"""Checks, for the whole run, that a fixed loader gives the data that the script's own would.

`moves.py` decides whether a dataset may go to other workers. Each batch comes with a report
(`reports.py`), which `iterator.py` checks through `checked.py` before the loop gets the batch.
"""
