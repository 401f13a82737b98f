"""The measured process: builds a pipeline from config and times it."""
