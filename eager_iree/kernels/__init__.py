"""Schedules the linalg of a kernel into explicit loops, as an IREE executable. Nothing here imports torch."""
