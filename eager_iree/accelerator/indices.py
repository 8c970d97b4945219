"""Which IREE device each index of the type `iree` stands for."""

import torch

from .. import native
from ..core.device import Device
from ..lowering.call import flatten
from ..native.interface import Core

TYPE = "iree"

# By index. None of them is the `Device` that `wrap` uses for the same backend, so each tells whose a call is.
devices: list[Device] = []


def core() -> Core:
    assert native.core is not None
    return native.core


def is_ours(value: object) -> bool:
    """Whether it is a tensor on an `iree` device."""
    return isinstance(value, torch.Tensor) and value.device.type == TYPE


def index_of(device: torch.device | str | int | None) -> int:
    """No device, or none with an index, means this thread's current one."""
    if isinstance(device, str | torch.device):
        device = torch.device(device)
        if device.type != TYPE:
            raise ValueError(f"Expected an {TYPE} device, but got: {device}")
        device = device.index
    if device is None:
        return torch.accelerator.current_device_index()
    if not 0 <= device < len(devices):
        raise RuntimeError(
            f"there is no device iree:{device}, as eager_iree.device() has given out only {len(devices)}"
        )
    return device


def index_in_graph(graph: torch.fx.GraphModule) -> int | None:
    """The device of the first device tensor in one of Dynamo's graphs, if it has any."""
    values = flatten([node.meta.get("example_value") for node in graph.graph.nodes])
    return next((x.device.index for x in values if is_ours(x)), None)
