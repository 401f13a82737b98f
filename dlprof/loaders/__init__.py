"""Loader factories and samplers. Modules import torch only when they need it."""
