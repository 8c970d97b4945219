"""Locks that a forked child finds free, with what they guard whole."""

import os
import threading


def _across_forks() -> threading.RLock:
    lock = threading.RLock()
    # The forking thread is the one that lives on in the child, so it can release the lock there.
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


# A fork takes them from the last to the first, and so must any thread that holds both.
# Guards the pools of device memory.
memory = _across_forks()
# Guards the queue, planning, the tables of kernels and devices, and the modules that those import on first use.
core = _across_forks()
