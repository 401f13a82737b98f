"""Renders records as a screen, a page, JSON, CSV, TensorBoard events and a trace."""
