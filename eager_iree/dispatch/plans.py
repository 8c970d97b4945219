"""The way of an op that computes: look up the plan for its call, and run that."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from .. import interrupts, locks
from ..backends.replaying import native_program
from ..compat import torch as internals
from ..config import settings
from ..core import strides as st
from ..core.device import Device, Loans, Runner
from ..core.spec import Number
from ..core.storage import Layout, Meta, Storage
from ..lowering import rules
from ..lowering.call import Call, Signature, substitute
from ..lowering.lowered import Lowered, Outputs
from ..lowering.metadata import Description, describe
from ..native.interface import NativeProgram
from ..ops.registry import Unsupported, bind
from . import host, recording, teaching, transfer, views
from .composite import CompositePlan, Dispatch
from .custom import BodyPlan
from .jobs import Job, Origin
from .queue import queue
from .recorded import RecordingPlan
from .scan import Foreign, Invocation, first_device
from .wrapper import DeviceTensor, new_tensor

_MAX_PLANS = 8192


class Plan(Protocol):
    """How all the calls with one key run."""

    def run(self, invocation: Invocation) -> Any:
        """What the op returns. Raises `Unsupported` only before it has changed anything."""


class FallbackPlan(NamedTuple):
    reason: str

    def run(self, invocation: Invocation) -> Any:
        raise Unsupported(self.reason)


class ResizePlan(NamedTuple):
    """The `out=` tensors take the layouts `targets`, and then the call starts again."""

    targets: list[Meta]
    planner: "Planner"

    def run(self, invocation: Invocation) -> Any:
        signature, args, kwargs = invocation.signature, invocation.args, invocation.kwargs
        for tensor, meta in zip(signature.arguments(signature.targets, args, kwargs), self.targets):
            if isinstance(tensor, DeviceTensor):
                views.relayout(tensor, Layout.of(tensor._view.layout.device, meta))
            else:
                tensor.resize_(meta.shape).as_strided_(meta.shape, meta.strides)
        return self.planner.run(signature, args, kwargs, invocation.device)


class KernelPlan:
    """The call runs a program. `layouts` are those of its new results."""

    def __init__(self, lowered: Lowered, description: Description) -> None:
        self.lowered, self.call, self.structure = lowered, lowered.call, description.results
        self.layouts = [Layout.of(self.call.device, meta) for meta in lowered.outputs.fresh]
        self.has_run = False
        self._runner: Runner | None = None

    @property
    def runner(self) -> Runner:
        if self._runner is None:
            with locks.core:
                self._runner = self._runner or self.call.device.load(self.lowered.program())
        return self._runner

    def run(self, invocation: Invocation) -> Any:
        outputs = [Storage(layout.nbytes) for layout in self.layouts]
        job = Job(self, invocation.storages + outputs, (*invocation.offsets, *invocation.numbers), Origin.now())
        if invocation.plain:
            self._run_with_plain_operands(job, invocation, self._runs_now(job))
        else:
            self._start(job)
        return self._returned(outputs, invocation)

    @interrupts.held
    def start(self, storages: list[Storage], values: tuple[Number, ...]) -> NativeProgram | None:
        """For the native core, when it knows the call but cannot run it. Gives what it can run next time."""
        self._start(Job(self, storages, values, Origin.now()))
        return native_program(self.runner) if self.has_run else None

    def _runs_now(self, job: Job) -> bool:
        """A guard's error is raised at the call."""
        waits = job.origin.thread.fuse or self.lowered.feeds or queue.busy
        return self.lowered.has_checks or (self.has_run and not waits)

    def _start(self, job: Job) -> None:
        if (tape := recording.tape.get()) is not None:
            tape.add(job)
        elif self._runs_now(job):
            queue.run_now(job)
        else:
            queue.submit(job)

    def _run_with_plain_operands(self, job: Job, invocation: Invocation, now: bool) -> None:
        """Their owner may change them as soon as the call returns, so those of a deferred job are copied."""
        plain, device = invocation.plain, self.call.device
        written = self.lowered.written.intersection(plain)
        if any(host.overlap(plain[slot], other) for slot in written for other in plain.values()):
            queue.finish()
            # PyTorch refuses some such calls, and a plan cannot see them.
            host.rehearse(invocation.signature, invocation.args, invocation.kwargs)
        with internals.unobserved(), Loans(device) as loans:
            if now or written:
                queue.clear_way(job)
            for slot, tensor in plain.items():
                storage, flat = job.storages[slot], transfer.flat_span(tensor)
                queue.make_room(flat.nbytes)
                storage.nbytes = flat.nbytes
                storage.data = loans.array(flat) if now and not written else device.upload(flat)
            queue.run_now(job) if now or written else queue.submit(job)
            for slot in written:
                tensor, storage = plain[slot], job.storages[slot]
                data = transfer.read_bytes(device, storage, 0, storage.nbytes).view(tensor.dtype)
                # Only the tensor's own elements: the gaps between them may belong to another target.
                shape = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride())]
                tensor.as_strided(shape, tensor.stride()).copy_(data.as_strided(shape, tensor.stride()))

    def _returned(self, outputs: Sequence[Storage], invocation: Invocation) -> Any:
        signature = self.call.signature
        if self.lowered.outputs.targets:
            given = [invocation.kwargs[name] for name in signature.outs] or invocation.args[:1]
            return None if not signature.returns else given[0] if signature.returns == 1 else tuple(given)
        tensors = map(new_tensor, outputs, self.layouts)
        return substitute(self.structure, lambda meta: None if meta is None else next(tensors))


class Planner:
    """The cache of plans. `dispatch` runs the ops that composites are made of."""

    def __init__(self, dispatch: Dispatch) -> None:
        self._dispatch = dispatch
        self.plans: dict[tuple, Plan] = {}
        self._lowered: weakref.WeakValueDictionary[tuple, KernelPlan] = weakref.WeakValueDictionary()

    def run(self, signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], device: Device | None) -> Any:
        try:
            invocation = Invocation(signature, args, kwargs, device)
            key = tuple(invocation.key)
            plan = self.plans.get(key) or self._remember(key, invocation)
            results = plan.run(invocation)
        except (Foreign, Unsupported) as error:
            reason = str(error)
        else:
            whole = plan.proven if type(plan) is RecordingPlan else plan
            if device is None and type(whole) is KernelPlan:
                teaching.teach_plan(whole, invocation)
            return results
        return fall_back(signature, args, kwargs, device, reason)

    def plan_for(self, invocation: Invocation) -> Plan:
        key = tuple(invocation.key)
        return self.plans.get(key) or self._remember(key, invocation)

    def _remember(self, key: tuple, invocation: Invocation) -> Plan:
        with locks.core:
            plan = self.plans.get(key) or self._make(invocation.call(), invocation)
            if len(self.plans) >= _MAX_PLANS:
                for old in list(self.plans)[: _MAX_PLANS // 4]:
                    del self.plans[old]
            self.plans[key] = plan
        return plan

    def _make(self, call: Call, invocation: Invocation) -> Plan:
        plan = self._make_by_rule(call, invocation)
        recordable = (
            call.rule is not None and call.rule.one_program and not (call.signature.written or call.number_kinds)
        )
        is_tuned = call.device.capabilities.lowering == "tuned"
        return RecordingPlan(plan, KernelPlan) if recordable and is_tuned and type(plan) is CompositePlan else plan

    def _make_by_rule(self, call: Call, invocation: Invocation) -> Plan:
        signature, args, kwargs = call.signature, invocation.args, invocation.kwargs
        if not signature.rules and signature.op.namespace != "aten" and internals.python_kernel(signature.op):
            return BodyPlan(call.device, self._dispatch)
        positional, named = bind(signature.op, signature.form, args, kwargs)
        call.rule = next((r for r in signature.rules if r.when is None or r.when(*positional, **named)), None)
        is_upstream = call.device.capabilities.lowering == "upstream"
        if is_upstream:
            from . import upstream  # It imports torch-mlir.

            if (early := upstream.early_plan(call, self._dispatch)) is not None:
                return early
        if call.rule is None:
            return FallbackPlan("it has no rule for these arguments" if signature.rules else "it has no rule")
        is_complex = any(operand.layout.dtype.is_complex for operand in call.operands)
        if call.rule.composite and is_complex and not call.rule.takes_complex:
            return FallbackPlan("it has no rule for complex numbers")
        if call.rule.data_dependent:
            return CompositePlan(call, None, self._dispatch)

        def rehearse() -> Any:
            queue.finish()
            return host.rehearse(signature, args, kwargs)

        description = describe(call, invocation.numbers, rehearse)
        if any(call.operands[i].layout.meta != m for i, m in zip(call.slots(signature.targets), description.targets)):
            return ResizePlan(description.targets, self)
        try:
            if is_upstream:
                return upstream.plan(call, description, self._dispatch)
            if call.rule.composite:
                return CompositePlan(call, description, self._dispatch)
            return self._lower(call, description, invocation)
        except Unsupported as reason:
            return FallbackPlan(str(reason))

    def _lower(self, call: Call, description: Description, invocation: Invocation) -> KernelPlan:
        """The stride of a dimension of size one can change only the results' strides. Calls that differ in nothing else
        share a plan, as `tokens[:, -1]` does while one sequence grows."""
        key = (call.rule, *map(_significant, invocation.key), *Outputs.of(call, description).results)
        plan = self._lowered.get(key)
        if plan is None:
            plan = self._lowered[key] = KernelPlan(rules.lower(call, description), description)
        return plan


def _significant(part: object) -> object:
    if type(part) is not Layout or 1 not in part.shape:
        return part
    return part.device, part.shape, st.significant(part.shape, part.strides), part.dtype, part.lazy


def fall_back(
    signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], device: Device | None, reason: str
) -> Any:
    queue.finish()
    return host.fall_back(signature, first_device((args, kwargs), device), args, kwargs, reason, settings().strict)
