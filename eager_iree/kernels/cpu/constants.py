"""Sizes that are compiled into kernels, and that the runtime must know to launch them."""

PANEL = 64
TILE_ROWS = 6
THIN_ROWS = 4
STACK_BYTES = 1 << 20
