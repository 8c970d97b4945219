"""Noise from PyTorch's generator, which is drawn on the host so that a seed gives eager's stream on every device.

A random op that also computes with a tensor is not a draw. It has a rule in `ops.distributions`, or falls back.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import ops
from ..compat import torch as internals
from ..compat.torch import Op
from ..core import strides as st
from ..core.device import Device
from ..counters import counters
from ..lowering.call import Signature
from . import host, recording
from .queue import queue
from .scan import first_device
from .wrapper import DeviceTensor

aten = torch.ops.aten

_MASK_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.bool)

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


def _draw_mask(target: torch.Tensor, p: float = 0.5, *, generator: torch.Generator | None = None) -> bool:
    """Dropout's draw, as a byte for each element. It waits for no earlier work. False if the call is unusual."""
    if not isinstance(target, DeviceTensor):
        return False
    layout = target._view.layout
    is_usual = layout.dtype in _MASK_DTYPES and layout.nbytes and st.is_dense(layout.shape, layout.strides)
    if not is_usual or layout.lazy or layout.device.capabilities.lowering != "tuned":
        return False
    recording.refuse()
    with contextlib.nullcontext() if internals.is_unobserved() else internals.unobserved():
        mask = torch.empty_strided(layout.shape, layout.strides, dtype=torch.bool, device="cpu")
        aten.copy_.default(target, mask.bernoulli_(p, generator=generator))
    return True


def draw(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], device: Device | None) -> Any:
    device, op = first_device((args, kwargs), device), signature.op
    if device in own_generators:
        return own_generators[device](signature, args, kwargs, device)
    if op is aten.bernoulli_.float and _draw_mask(*args, **kwargs):
        counters.random_draws[signature.name] += 1
        return args[0]
    if _copies_layout(op) and isinstance(args[0], DeviceTensor):
        with internals.unobserved():
            args = (torch.empty_strided(args[0].shape, args[0].stride(), dtype=args[0].dtype, device="cpu"), *args[1:])
    queue.finish()
    results = host.run_on_host(signature, device, args, kwargs, overwrites=internals.base_name(op) in ops.RANDOM_FILLS)
    counters.random_draws[signature.name] += 1
    return results
