"""Reads frames from video files, with a choice of decoders."""
