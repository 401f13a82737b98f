"""Wraps the operating system's services, for both the supervisor and the measured processes."""
