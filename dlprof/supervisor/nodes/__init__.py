"""The machines of a trial, as sources of events."""
