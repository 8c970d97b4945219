"""The CPU's schedules."""
