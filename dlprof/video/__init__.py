"""Reads frames from video files, with a choice of decoders."""

SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")
