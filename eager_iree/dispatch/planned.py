"""The way of an op that computes: look up its plan by the call's signature, and run that."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from .. import torch_internals as internals
from ..backends.base import TorchMLIREagerBackend
from ..config import settings
from ..errors import CompileError, EagerIREEError
from ..ops.context import Meta
from ..ops.registry import Unsupported, bind
from . import host, transfer, views
from .composite import CompositePlan, Dispatch
from .metadata import describe
from .plan import Job, KernelPlan
from .program import CheckFailed
from .queue import queue
from .signature import Call, NumberSlot, Operand, Signature, TensorSlot, flatten, substitute
from .wrapper import DeviceTensor, Layout, Storage, new_tensor

_MAX_PLANS = 8192
_NUMBERS = (int, float, bool)
_STATIC = itertools.repeat(False)

plans: dict[tuple, Any] = {}


class _Foreign(Exception):
    """An argument is something that no plan can take."""


class _Fallback(NamedTuple):
    reason: str


class _Resize(NamedTuple):
    """The `out=` tensors must first take these shapes."""

    targets: list[Meta]


def number_class(value: Any) -> Any:
    """All that a plan may depend on in a number: its type, whether it is zero, and what it fits in."""
    kind = type(value)
    if kind is float:
        if 0.0 < value < 127.0:
            return float
        return (value > 0, math.frexp(value)[1], float) if value and math.isfinite(value) else repr(value)
    if kind is bool:
        return repr(value)
    if 1 < value < 128:
        return int
    return (value < 0, (~value if value < 0 else value).bit_length(), int)


class _Scan:
    """Splits a call's arguments into the key of its plan, and what changes from call to call."""

    __slots__ = ("arguments", "backend", "key", "numbers", "offsets", "plain", "storages")

    def backend_of_call(self) -> TorchMLIREagerBackend:
        if self.backend is None:
            tensors = (x for x in flatten(self.arguments) if isinstance(x, DeviceTensor))
            self.backend = next(tensors)._state[1].backend
        return self.backend

    def __init__(self, signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], backend: Any) -> None:
        self.arguments, self.backend = (args, kwargs), backend
        self.key: list[Any] = [signature, torch.get_default_dtype(), backend]
        self.storages: list[Storage] = []
        self.offsets: list[int] = []
        self.numbers: list[Any] = []
        self.plain: list[tuple[int, torch.Tensor]] = []
        self.add(args, signature.dynamic_positions)
        if kwargs:
            self.key += kwargs
            self.add(kwargs.values(), map(signature.dynamic.get, kwargs))
        storages = self.storages
        if len(storages) > 1 and len(set(storages)) < len(storages):
            self.key += self.sharing()

    def add(self, values: Iterable[Any], dynamic: Iterable[bool | None]) -> None:
        key = self.key
        for value, is_dynamic in zip(values, dynamic):
            kind = type(value)
            if isinstance(value, DeviceTensor):
                storage, layout, offset = value._state
                key.append(layout)
                self.storages.append(storage)
                self.offsets.append(offset)
            elif kind in _NUMBERS:
                if is_dynamic:
                    key.append(number_class(value))
                    self.numbers.append(value)
                else:
                    key.append(value if kind is int else repr(value))
            elif kind is list or kind is tuple:
                key.append((len(value),))
                self.add(value, _STATIC)
            elif isinstance(value, torch.Tensor):
                self.add_plain(value)
            elif kind is complex:
                raise _Foreign("kernels do not compute in complex numbers")
            else:
                key.append(value)

    def add_plain(self, tensor: torch.Tensor) -> None:
        if not host.is_strided_cpu(tensor) or tensor._is_zerotensor():
            raise _Foreign("an operand is not a strided CPU tensor")
        self.key.append(Layout.like(self.backend_of_call(), tensor))
        self.plain.append((len(self.storages), tensor))
        self.storages.append(Storage(0))
        self.offsets.append(0)

    def sharing(self) -> list[tuple[int, int]]:
        """For each operand, the first with the same storage, and how far after that one it starts."""
        first: dict[Storage, int] = {}
        bases = [first.setdefault(storage, i) for i, storage in enumerate(self.storages)]
        return [(base, offset - self.offsets[base]) for base, offset in zip(bases, self.offsets)]


def _call_of(signature: Signature, scan: _Scan, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
    layouts = [item for item in scan.key if type(item) is Layout]
    backend = layouts[0].backend if layouts else scan.backend_of_call()
    for layout in layouts:
        if not backend._shares_memory_with(layout.backend):
            raise EagerIREEError(
                f"{signature.name} got tensors on two devices, {backend!r} and {layout.backend!r}: "
                "move one with eager_iree.wrap(tensor, device=...)"
            )
    tensors, kinds = itertools.count(), []

    def slot(name: str, value: Any) -> Any:
        if signature.dynamic[name] and type(value) in _NUMBERS:
            kinds.append(type(value))
            return NumberSlot(len(kinds) - 1, type(value))
        return substitute(value, lambda x: TensorSlot(next(tensors)) if isinstance(x, torch.Tensor) else x)

    template = tuple(map(slot, signature.names, args)), {name: slot(name, x) for name, x in kwargs.items()}
    operands = [Operand(layout, *shared) for layout, shared in zip(layouts, scan.sharing())]
    return Call(signature, backend, *template, operands, kinds)


def _make_plan(
    signature: Signature, scan: _Scan, args: Sequence[Any], kwargs: dict[str, Any], dispatch: Dispatch
) -> Any:
    call = _call_of(signature, scan, args, kwargs)
    positional, named = bind(signature.op, signature.form, args, kwargs)
    call.rule = next((r for r in signature.rules if r.when is None or r.when(*positional, **named)), None)
    if call.rule is None:
        return _Fallback("it has no rule for these arguments" if signature.rules else "it has no rule")
    if call.rule.composite and any(operand.layout.dtype.is_complex for operand in call.operands):
        return _Fallback("kernels do not compute in complex numbers")
    if call.rule.data_dependent:
        return CompositePlan(call, None, dispatch)

    def rehearse() -> Any:
        queue.finish()
        return host.rehearse(signature, args, kwargs)

    description = describe(call, scan.numbers, rehearse)
    if any(call.operands[i].layout.meta != m for i, m in zip(call.slots(signature.targets), description.targets)):
        return _Resize(description.targets)
    if call.rule.composite:
        return CompositePlan(call, description, dispatch)
    try:
        return KernelPlan(call, description)
    except Unsupported as reason:
        return _Fallback(str(reason))


def _remember(key: tuple, plan: Any) -> None:
    if len(plans) >= _MAX_PLANS:
        for old in list(plans)[: _MAX_PLANS // 4]:
            plans.pop(old, None)
    plans[key] = plan


def fall_back(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], backend: Any, reason: str) -> Any:
    tensors = (x._state[1].backend for x in flatten((args, kwargs)) if isinstance(x, DeviceTensor))
    queue.finish()
    return host.fall_back(signature, next(tensors, backend), args, kwargs, reason, settings().strict)


def planned_handler(dispatch: Dispatch) -> Any:
    def run(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], backend: Any = None) -> Any:
        try:
            scan = _Scan(signature, args, kwargs, backend)
        except _Foreign as reason:
            return fall_back(signature, args, kwargs, backend, str(reason))
        key = tuple(scan.key)
        plan = plans.get(key)
        if plan is None:
            plan = _make_plan(signature, scan, args, kwargs, dispatch)
            _remember(key, plan)
        if type(plan) is KernelPlan:
            outputs = [Storage(layout.nbytes) for layout in plan.layouts]
            values = (*scan.offsets, *scan.numbers)
            if scan.plain:
                _launch_with_plain(plan, scan.storages + outputs, values, scan.plain)
            else:
                launch(plan, scan.storages + outputs, values)
            return new_tensor(outputs[0], plan.layouts[0]) if plan.single else plan.returned(outputs, args, kwargs)
        if type(plan) is _Resize:
            _resize(signature.arguments(signature.targets, args, kwargs), plan.targets)
            return run(signature, args, kwargs, backend)
        try:
            if type(plan) is CompositePlan:
                return plan.run(args, kwargs)
            reason = plan.reason
        except Unsupported as error:
            reason = str(error)
        return fall_back(signature, args, kwargs, backend, reason)

    return run


def _resize(targets: list[torch.Tensor], metas: list[Meta]) -> None:
    for tensor, meta in zip(targets, metas):
        if isinstance(tensor, DeviceTensor):
            views.relayout(tensor, Layout.of(tensor._state[1].backend, meta))
        else:
            tensor.resize_(meta.shape).as_strided_(meta.shape, meta.strides)


def launch(plan: KernelPlan, storages: list[Storage], values: tuple) -> None:
    """Runs a plan now if nothing stands in the way, and queues it otherwise."""
    options, program = settings(), plan.program
    if program.has_checks:
        _run_now(Job(plan, storages, values, options.strict))
    elif options.fuse or queue.busy or not program.has_run:
        queue.submit(Job(plan, storages, values, options.strict), options.fuse)
    else:
        try:
            program.run(storages, values)
        except (CheckFailed, CompileError) as failure:
            Job(plan, storages, values, options.strict).recover(failure)


def _run_now(job: Job) -> None:
    job.ready()
    queue.finish()
    job.run()


def _launch_with_plain(
    plan: KernelPlan, storages: list[Storage], values: tuple, plain: list[tuple[int, torch.Tensor]]
) -> None:
    """Plain operands are copied if the launch is deferred, since their owner may change them."""
    options, program = settings(), plan.program
    written = [(slot, tensor) for slot, tensor in plain if slot in program.written]
    now = bool(written) or program.has_checks or (program.has_run and not options.fuse and not queue.busy)
    with internals.unobserved():
        for slot, tensor in plain:
            flat = transfer.flat_span(tensor)
            storages[slot].nbytes = flat.nbytes
            storages[slot].data = transfer.upload(plan.call.backend, flat, borrow=now and not written)
        if not now:
            launch(plan, storages, values)
            return
        _run_now(Job(plan, storages, values, options.strict))
        for slot, tensor in written:
            data = transfer.read_bytes(plan.call.backend, storages[slot], 0, storages[slot].nbytes)
            # Only the tensor's own elements: the gaps between them may belong to another target.
            shape = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride())]
            tensor.as_strided(shape, tensor.stride()).copy_(data.view(tensor.dtype).as_strided(shape, tensor.stride()))
