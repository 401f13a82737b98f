"""Samples stacks: one thread takes the samples, and subscribers add them up."""
