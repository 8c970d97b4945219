"""Whole graphs, compiled at once: `compile_module`, `explain` and the `torch.compile` backend."""
