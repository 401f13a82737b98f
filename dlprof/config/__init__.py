"""The types of config values, and what is done with a resolved config."""
