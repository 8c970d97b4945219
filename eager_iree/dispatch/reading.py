"""Reads a tensor's values, once the work that they wait for is done."""

import torch

from ..compat import torch as internals
from . import host
from .queue import queue
from .wrapper import DeviceTensor


def to_host(tensor: DeviceTensor) -> torch.Tensor:
    """A plain tensor with the same values and strides."""
    queue.finish()
    with internals.unobserved():
        return host.Mirror(tensor).on_host(tensor)
