"""What a trial and a watched script both need, to time a loader and tell the supervisor."""
