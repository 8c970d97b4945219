"""What `enable`, the tools that watch ops, and `run` have switched on."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..compat import torch as internals
from ..core.device import Device
from ..dispatch.wrapper import Mode

if TYPE_CHECKING:
    from .enable import Watcher


class FunctionMode(Mode):
    """Marks the one that sees functions rather than ops."""


class _Thread(threading.local):
    device: Device | None = None
    watchers: tuple[Watcher, ...] = ()
    busy = False
    # The PyTorch function that the program called.
    function: Any = None


@dataclasses.dataclass
class _Process:
    # Under `run`, device tensors print and share with NumPy as plain ones do, and loaded weights move to the device.
    runs_script: bool = False


state, process = _Thread(), _Process()
# A forked child, such as a DataLoader's worker, inherits PyTorch's modes; its work belongs on the host.
os.register_at_fork(after_in_child=lambda: vars(state).clear())


@contextlib.contextmanager
def setting(name: str, value: Any) -> Iterator[None]:
    before = getattr(state, name)
    setattr(state, name, value)
    try:
        yield
    finally:
        setattr(state, name, before)


@contextlib.contextmanager
def out_of_the_way() -> Iterator[None]:
    """Inside, PyTorch finds none of our modes. Some of it refuses any mode, or takes another path under one."""
    with setting("device", None), setting("watchers", ()), internals.without_modes(Mode):
        yield
