"""A composite that becomes one program."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from .. import interrupts
from ..core.storage import View
from ..lowering.call import flatten, substitute
from ..lowering.joining import NotOneProgram, join
from ..lowering.lowered import Lowered, Outputs
from ..lowering.metadata import Description
from . import recording
from .composite import CompositePlan
from .fusion import Fused
from .jobs import Job
from .queue import queue
from .reading import from_host
from .scan import Invocation
from .wrapper import DeviceTensor

if TYPE_CHECKING:
    from .plans import KernelPlan


class RecordingPlan:
    """Records the composite's ops, and queues them in their pieces. Once each piece has run, so that none can fail
    to compile, calls run the pieces' joined program instead."""

    def __init__(self, composite: CompositePlan, kernel_plan: Callable[[Lowered, Description], KernelPlan]) -> None:
        self._composite, self._kernel_plan = composite, kernel_plan
        self._joined: KernelPlan | None = None
        self._unproven: list[KernelPlan | Fused] = []
        self._is_recordable = True

    @property
    def proven(self) -> KernelPlan | None:
        self._unproven = [piece for piece in self._unproven if not piece.has_run]
        return None if self._unproven else self._joined

    def run(self, invocation: Invocation) -> Any:
        if recording.tape.get() is not None or not self._is_recordable:
            return self._composite.run(invocation)
        if (joined := self.proven) is not None:
            return joined.run(invocation)
        device = self._composite.call.device

        def on_device(x: Any) -> Any:
            return from_host(device, x) if isinstance(x, torch.Tensor) and not isinstance(x, DeviceTensor) else x

        args, kwargs = substitute((tuple(invocation.args), invocation.kwargs), on_device)
        tape = recording.Tape()
        try:
            results = interrupts.atomically(lambda: self._record(tape, args, kwargs))
        except NotOneProgram:
            self._is_recordable = False
            return self._composite.run(invocation)
        queue.extend(tape.works)
        return results

    def _record(self, tape: recording.Tape, args: tuple, kwargs: dict[str, Any]) -> Any:
        call = self._composite.call
        with recording.onto(tape):
            results = self._composite.run(Invocation(call.signature, args, kwargs, call.device))
        tape.close()
        views: list[View] = [x._view for x in flatten(results) if isinstance(x, DeviceTensor)]
        if len(views) < sum(x is not None for x in flatten(results)) or any(view.offset for view in views):
            raise NotOneProgram
        operands = [x._view for x in flatten((args, kwargs)) if isinstance(x, DeviceTensor)]
        program = join(call.signature.name, tape.parts(), operands, [view.storage for view in views])
        description = Description(substitute(results, lambda x: None if x is None else x._view.layout.meta), [])
        lowered = Lowered(call, Outputs.of(call, description), program, frozenset(), has_checks=False)
        self._joined = self._kernel_plan(lowered, description)
        self._unproven = [work.plan if isinstance(work, Job) else work.fused for work in tape.works]
        return results
