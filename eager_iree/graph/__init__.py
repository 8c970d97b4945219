"""Tensor expressions, and their cutting into kernel specs."""
