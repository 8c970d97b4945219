"""From a call of an op to a program."""
