"""Noise from PyTorch's generator, which is drawn on the host so that a seed gives eager's stream on every device.

A random op that also computes with a tensor is not a draw. It has a rule in `ops.distributions`, or falls back.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import ops
from ..compat import torch as internals
from ..compat.torch import Op
from ..core.device import Device
from ..counters import counters
from ..lowering.call import Signature
from . import host
from .queue import queue
from .scan import first_device
from .wrapper import DeviceTensor

aten = torch.ops.aten

# How the devices that have a generator of their own draw instead.
own_generators: dict[Device, Callable[[Signature, Sequence[Any], dict[str, Any], Device], Any]] = {}


def _copies_layout(op: Op) -> bool:
    """Whether the op's first tensor only says how to lay out its result."""
    return internals.base_name(op).endswith("_like") or op in (aten.bernoulli.p, aten.bernoulli.float_out)


def is_draw(op: Op) -> bool:
    name = internals.base_name(op)
    if op.namespace != "aten" or name not in ops.RANDOM:
        return False
    tensors = sum(str(argument.type) == "Tensor" and not argument.is_out for argument in internals.schema(op).arguments)
    return _copies_layout(op) or tensors == (name in ops.RANDOM_FILLS)


def draw(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], device: Device | None) -> Any:
    device, op = first_device((args, kwargs), device), signature.op
    if device in own_generators:
        return own_generators[device](signature, args, kwargs, device)
    if _copies_layout(op) and isinstance(args[0], DeviceTensor):
        with internals.unobserved():
            args = (torch.empty_strided(args[0].shape, args[0].stride(), dtype=args[0].dtype, device="cpu"), *args[1:])
    queue.finish()
    results = host.run_on_host(signature, device, args, kwargs, overwrites=internals.base_name(op) in ops.RANDOM_FILLS)
    counters.random_draws[signature.name] += 1
    return results
