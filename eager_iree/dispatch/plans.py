"""The way of an op that computes: look up its plan by the call's signature, and run that."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..compat import torch as internals
from ..config import settings
from ..errors import CompileError
from ..lowering.call import Call, Signature
from ..lowering.metadata import describe
from ..ops.context import Meta
from ..ops.registry import Unsupported, bind
from ..backends.drivers import synchronize_devices
from . import host, transfer, views
from .composite import CompositePlan, Dispatch
from .jobs import Job, KernelPlan
from .queue import queue
from .scan import Foreign, Staged, backend_of, call_of, scan, sharing
from .wrapper import DeviceTensor, Layout, Storage, new_tensor

_MAX_PLANS = 8192

plans: dict[tuple, Any] = {}


class _Fallback(NamedTuple):
    reason: str


class _Resize(NamedTuple):
    """The `out=` tensors must first take these shapes."""

    targets: list[Meta]


def _make_plan(call: Call, numbers: list[Any], args: Sequence[Any], kwargs: dict[str, Any], dispatch: Dispatch) -> Any:
    signature = call.signature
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

    description = describe(call, numbers, rehearse)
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
    queue.finish()
    return host.fall_back(signature, backend_of((args, kwargs), backend), args, kwargs, reason, settings().strict)


def planned_handler(dispatch: Dispatch) -> Any:
    default_dtype = torch.get_default_dtype

    def run(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], backend: Any = None) -> Any:
        parts: list[Any] = [signature, default_dtype(), backend]
        storages: list[Storage] = []
        values: list[Any] = []
        numbers: list[Any] = []
        try:
            plain = scan(args, signature.dynamic_positions, parts, storages, values, numbers)
            if kwargs:
                parts += kwargs
                plain |= scan(kwargs.values(), map(signature.dynamic.get, kwargs), parts, storages, values, numbers)
        except Foreign as error:
            return fall_back(signature, args, kwargs, backend, str(error))
        count = len(storages)
        if count > 1 and (storages[0] is storages[1] if count == 2 else len(set(storages)) < count):
            parts += sharing(storages, values)
        key = tuple(parts)
        plan = plans.get(key)
        if plan is None:
            call = call_of(signature, args, kwargs, backend, sharing(storages, values))
            plan = _make_plan(call, numbers, args, kwargs, dispatch)
            _remember(key, plan)
        if type(plan) is not KernelPlan:
            return run_other(plan, signature, args, kwargs, backend)
        if plain and plan.written and _plain_operands_overlap(storages, plan.written):
            queue.finish()
            host.rehearse(signature, args, kwargs)  # PyTorch refuses some such calls, and a plan cannot see them.
        for layout in plan.layouts:
            storages.append(Storage(layout.nbytes))
        options = settings()
        if plain or options.fuse or queue.busy or not plan.direct:
            _submit(Job(plan, storages, (*values, *numbers), options.strict), options.fuse, plain)
        else:
            try:
                plan.program.run(storages, (*values, *numbers))
            except CompileError as failure:
                Job(plan, storages, (*values, *numbers), options.strict).recover(failure)
        return new_tensor(storages[count], layout) if plan.single else plan.returned(storages[count:], args, kwargs)

    def run_other(plan: Any, signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], backend: Any) -> Any:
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


def _plain_operands_overlap(storages: list[Storage], written: set[int]) -> bool:
    staged = {slot: storage.tensor for slot, storage in enumerate(storages) if type(storage) is Staged}
    return any(host.overlap(staged[slot], other) for slot in written.intersection(staged) for other in staged.values())


def _resize(targets: list[torch.Tensor], metas: list[Meta]) -> None:
    for tensor, meta in zip(targets, metas):
        if isinstance(tensor, DeviceTensor):
            views.relayout(tensor, Layout.of(tensor._state[1].backend, meta))
        else:
            tensor.resize_(meta.shape).as_strided_(meta.shape, meta.strides)


def _submit(job: Job, fuse: bool, plain: bool) -> None:
    """Queues a job, unless it must run now: to raise a guard's error, or to write to a plain tensor.

    Plain operands of a queued job are copied, since their owner may change them.
    """
    plan, backend = job.plan, job.plan.call.backend
    if not plain:
        _run_now(job) if plan.has_checks else queue.submit(job, fuse)
        return
    staged = {slot: storage.tensor for slot, storage in enumerate(job.storages) if type(storage) is Staged}
    written = plan.written.intersection(staged)
    now = bool(written) or plan.has_checks or (plan.direct and not fuse and not queue.busy)
    with internals.unobserved():
        for slot, tensor in staged.items():
            flat = transfer.flat_span(tensor)
            job.storages[slot].nbytes = flat.nbytes
            job.storages[slot].data = transfer.upload(backend, flat, borrow=now and not written)
        _run_now(job) if now else queue.submit(job, fuse)
        # A borrowed tensor is its owner's again on return, so nothing may still be reading it.
        if now and any(tensor.nbytes >= transfer.BORROW_BYTES for tensor in staged.values()):
            synchronize_devices()
        for slot in written:
            tensor, storage = staged[slot], job.storages[slot]
            data = transfer.read_bytes(backend, storage, 0, storage.nbytes).view(tensor.dtype)
            # Only the tensor's own elements: the gaps between them may belong to another target.
            shape = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride())]
            tensor.as_strided(shape, tensor.stride()).copy_(data.as_strided(shape, tensor.stride()))


def _run_now(job: Job) -> None:
    job.ready()
    queue.finish()
    job.run()
