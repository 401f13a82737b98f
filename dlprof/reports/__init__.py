"""Renders records for people: terminal, TensorBoard, CSV and trace."""
