"""The base of the instrument package: hooks, fault isolation and the link to the supervisor."""
