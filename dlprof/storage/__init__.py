"""Where data lies when it is not in the user's own files: the sample cache, and object storage."""
