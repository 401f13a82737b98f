"""The formats in which measured processes and their supervisor talk, through a scratch folder."""
