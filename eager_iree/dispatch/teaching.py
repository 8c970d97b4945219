"""Tells the native core what Python has decided, so that it can repeat that with no Python.

The core stands before `__torch_dispatch__`. It passes on whatever it has not been taught, and so can only make a call
quicker, never change what it does.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from .. import native
from ..backends.replaying import native_program
from ..compat import torch as internals
from ..config import Settings, settings
from ..core.device import BORROW_BYTES
from ..core.storage import Layout, Storage, View
from ..counters import counters
from ..lowering.call import NumberSlot, Signature
from ..lowering.lowered import Lowered
from ..lowering.numbers import BOUNDARIES
from ..native.interface import Core, Joining, Return, Route
from ..runtime import observe
from .fusion import NativeOpenRegion, Path
from .queue import queue
from .scan import Invocation
from .wrapper import DeviceTensor

if TYPE_CHECKING:
    from .plans import KernelPlan


def _connect(core: Core) -> None:
    def view(tensor: torch.Tensor) -> View:
        # While an exporter reads the tensor's memory, the link to our storage is in the storage object.
        storage = core.storage_of(tensor) or vars(internals.own_storage(tensor))["device_storage"][0]
        return View(storage, Layout.like(storage.device, tensor), int(tensor.storage_offset()))

    watched = queue.backlog, observe.timers, observe.listeners, internals.PROFILER_FLAG
    core.connect(Storage, counters, Settings, settings, DeviceTensor.concrete, *watched, Path, BOUNDARIES)
    queue.region = NativeOpenRegion(core)
    internals.hide_from_dynamo(view)
    DeviceTensor._view = property(view)  # type: ignore[assignment, misc]


native.on_load.append(_connect)


def teach_route(signature: Signature, route: Route) -> None:
    if native.core is not None:
        native.core.intercept(*internals.full_name(signature.op), route, signature.dynamic_positions)


def teach_plan(plan: KernelPlan, invocation: Invocation) -> None:
    """Comes after the plan has run for a call that the core may have passed on."""
    core, call, plain = native.core, plan.call, invocation.plain
    # The core copies a plain operand, if it reaches the device's memory. It never borrows or writes one.
    copied = call.device.replays and all(call.operands[slot].layout.nbytes < BORROW_BYTES for slot in plain)
    if core is None or (plain and (not copied or plan.lowered.written.intersection(plain))):
        return
    storages = [None if slot in plain else storage for slot, storage in enumerate(invocation.storages)]
    results = [(layout.shape, layout.strides, layout.dtype, layout.nbytes) for layout in plan.layouts]
    names = call.signature.names
    given = [*zip(names, call.args), *call.kwargs.items()]
    numbers = [names.index(name) for name, value in given if type(value) is NumberSlot]
    program = native_program(plan.runner) if plan.has_run else None
    name = internals.full_name(call.signature.op)
    core.teach(*name, storages, plan, results, list(_returns(plan)), numbers, _joining(plan.lowered), program)


def _joining(lowered: Lowered) -> Joining:
    if not lowered.fusable:
        return Joining.NEVER
    return Joining.ALWAYS if lowered.feeds else Joining.IF_FED if lowered.leads else Joining.WITH_FUSE


def _returns(plan: KernelPlan) -> Iterator[tuple[Return, int]]:
    signature = plan.call.signature
    if not signature.returns:
        return
    if plan.lowered.outputs.targets:
        yield from ((Return.ARGUMENT, signature.names.index(name)) for name in signature.targets)
        return
    for item in plan.structure if signature.returns > 1 else [plan.structure]:
        if type(item) is list:
            yield Return.RESULTS, len(item)
        else:
            yield Return.UNDEFINED if item is None else Return.RESULT, 0


def forget_plans() -> None:
    if native.core is not None:
        native.core.forget_plans()
