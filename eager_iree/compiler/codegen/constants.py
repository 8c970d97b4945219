"""Sizes that are compiled into kernels, and that the runtime must know to launch them."""

PANEL = 64
TILE_ROWS = 6
THIN_ROWS = 2
STACK_BYTES = 1 << 20
# Each counter of a shared launch has a cache line to itself.
COUNTER_WORDS = 8
