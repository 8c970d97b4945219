"""The CPU, as IREE's local drivers run it."""
