"""From tensor expressions to kernel specs. `spec` imports no torch: compile workers use it."""
