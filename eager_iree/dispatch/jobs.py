"""How one kind of call runs as kernels."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import CompileError, UnsupportedOpError
from ..graph.nodes import Buffer, count_products
from ..lowering import rules as trace
from ..lowering.call import Call, flatten, substitute
from ..lowering.metadata import Description
from ..ops.context import Meta
from ..runtime.runner import CheckFailed, Program
from . import host
from .wrapper import Layout, Storage, new_tensor


class _NotCompiled(CompileError, UnsupportedOpError):
    """In strict mode, a kernel that does not compile is also an op that cannot run."""


class KernelPlan:
    """`targets` are the operands that take the results; if there are none, `layouts` are new tensors.

    A plan that `leads` starts a fused region. One that is `direct` has its kernels, and no guard.
    """

    def __init__(self, call: Call, description: Description) -> None:
        self.call = call
        self.targets = call.slots(call.signature.targets)
        self._structure = description.results
        self.results: Sequence[Meta | None] = description.targets if self.targets else flatten(description.results)
        if not call.signature.returns and not self.targets:
            self.results = []
        self.layouts = [] if self.targets else [Layout.of(call.backend, m) for m in self.results if m is not None]
        self.single = not self.targets and isinstance(description.results, Meta)
        buffers = [Buffer(0, operand.layout.dtype, slot) for slot, operand in enumerate(call.operands)]
        operands = [trace.load(buffers[base], layout.meta, delta) for layout, base, delta in call.operands]
        values, checks = trace.apply_rule(call, operands, len(operands), self.results)
        self.has_checks = bool(checks)
        targets = [call.operands[number] for number in self.targets]
        self.fusable = (
            not checks
            and not any(buffer.writes for buffer in buffers)
            and len({target.base for target in targets}) == len(targets)
        )
        fresh: list[Buffer] = []
        for number, (value, meta) in enumerate(zip(values, self.results)):
            if not self.targets and meta is not None:
                fresh.append(trace.store_fresh(value, meta, fresh))
            elif value is not None:
                trace.store(value, operands[self.targets[number]])
        self.written = {slot for slot, buffer in enumerate(buffers) if buffer.writes}
        self.shape = next((meta.shape for meta in self.results if meta is not None), ())
        products = count_products(fresh + buffers)
        self.leads, self.operand_count = products > 0, len(operands)
        # Attention and appending to a cache gain nothing, and their shapes change with each generated token.
        self.fusable &= products < 2 and not any(len({write.shape for write in b.writes}) > 1 for b in fresh)
        self.direct = False
        self._graph: Any = buffers, fresh, checks

    @functools.cached_property
    def program(self) -> Program:
        """Scheduled on first use: an op that is always fused needs no program of its own."""
        program = Program(self.call.backend, self.call.signature.name, *self._graph)
        self._graph = None
        return program

    def returned(self, outputs: Sequence[Storage], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """What the op returns, given the storages of its new results."""
        signature = self.call.signature
        if self.targets:
            given = [kwargs[name] for name in signature.outs] or args[:1]
            return None if not signature.returns else given[0] if signature.returns == 1 else tuple(given)
        tensors = map(new_tensor, outputs, self.layouts)
        return substitute(self._structure, lambda meta: None if meta is None else next(tensors))


class Job(NamedTuple):
    """One call of a plan. `storages` are its operands', then its results'."""

    plan: KernelPlan
    storages: list[Storage]
    values: tuple
    strict: bool

    @property
    def outputs(self) -> list[Storage]:
        return self.storages[len(self.plan.call.operands) :]

    def ready(self) -> bool:
        return self.plan.program.ready()

    def run(self) -> None:
        try:
            self.plan.program.run(self.storages, self.values)
            self.plan.direct = not self.plan.has_checks
            return
        except (CheckFailed, CompileError) as error:
            failure = error
        self.recover(failure)

    def recover(self, failure: CheckFailed | CompileError) -> None:
        """Repeats the call in PyTorch, which raises its own error if the call is to blame."""
        call = self.plan.call
        if self.strict and isinstance(failure, CompileError):
            message = f"{call.signature.name} cannot run on IREE. {failure}"
            raise _NotCompiled(message, failure.stage, failure.reproducer, failure.transient)
        states = zip(self.storages, call.operands, self.values)
        tensors = [new_tensor(storage, operand.layout, offset) for storage, operand, offset in states]
        args, kwargs = call.fill(tensors, self.values[len(tensors) :])
        results = host.fall_back(call.signature, call.backend, args, kwargs, str(failure), self.strict)
        fresh = [value for value in flatten(results) if value is not None]
        for storage, layout, value in zip(self.outputs, self.plan.layouts, fresh):
            host.fill_storage(storage, layout, value)
