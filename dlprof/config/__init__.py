"""The types of config values, and tools that check, edit and instantiate a resolved config."""
