"""The records that every other package shares. `spec` and `target` import no torch: compile workers use them."""
