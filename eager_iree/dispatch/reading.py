"""Reads and makes device tensors from the host, in their turn among the work that waits."""

import torch

from .. import interrupts, native
from ..compat import torch as internals
from ..core.device import Device
from . import host, transfer
from .queue import queue
from .wrapper import DeviceTensor


def to_host(tensor: DeviceTensor) -> torch.Tensor:
    """A plain tensor with the same values and strides."""
    copy = native.core.to_host(tensor) if native.core is not None and internals.is_unobserved() else None
    return _to_host(tensor) if copy is None else copy


@interrupts.held
def _to_host(tensor: DeviceTensor) -> torch.Tensor:
    queue.finish()
    with internals.unobserved():
        return host.Mirror(tensor).on_host(tensor)


@interrupts.held
def from_host(device: Device, tensor: torch.Tensor) -> DeviceTensor:
    """A device tensor with a plain tensor's values and strides."""
    queue.make_room(tensor.nbytes)
    with internals.unobserved():
        return transfer.to_device(device, tensor)
