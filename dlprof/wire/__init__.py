"""How measured processes and their supervisor talk, through a scratch folder."""
