"""The private names of Python's own library that this package uses."""

# `signal` wraps these in slow conversions to enums.
from _signal import getsignal as get_signal_handler  # type: ignore[import-not-found]
from _signal import signal as set_signal_handler

__all__ = ["get_signal_handler", "set_signal_handler"]
