"""What all of the instrument builds on: hooks, fault isolation and the link to the supervisor."""
