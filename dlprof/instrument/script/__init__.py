"""Watches or records a user's unchanged script, from inside its processes."""
