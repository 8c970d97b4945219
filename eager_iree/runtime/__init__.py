"""IREE devices: their memory, transfers and launches."""
