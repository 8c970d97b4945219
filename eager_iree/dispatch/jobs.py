"""One call of a plan that runs kernels, and what happens if they fail."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch

from ..backends.recording import OnlyOnTarget
from ..config import Settings, settings
from ..core.device import RunFailure, flushes_subnormals
from ..core.spec import Number
from ..core.storage import Storage
from ..errors import CompileError, UnsupportedOpError
from ..lowering.call import flatten
from . import host
from .wrapper import new_tensor

if TYPE_CHECKING:
    from .plans import KernelPlan


class _NotCompiled(CompileError, UnsupportedOpError):
    """In strict mode, a kernel that does not compile is also an op that cannot run."""


def not_compiled(name: str, cause: CompileError) -> CompileError:
    return _NotCompiled(f"{name} cannot run on IREE. {cause}", cause.stage, cause.reproducer, cause.transient)


class Origin(NamedTuple):
    """The thread that made a call, and what was set there at the time. Deferred work may run on any thread."""

    thread: Settings
    strict: bool
    flushes_subnormals: bool

    @classmethod
    def now(cls) -> Origin:
        thread = settings()
        return cls(thread, thread.strict, flushes_subnormals())

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        differs = self.flushes_subnormals != flushes_subnormals()
        if differs:
            torch.set_flush_denormal(self.flushes_subnormals)
        try:
            yield
        finally:
            if differs:
                torch.set_flush_denormal(not self.flushes_subnormals)


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    if dtype is not before:
        torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        if dtype is not before:
            torch.set_default_dtype(before)


class Job(NamedTuple):
    """`storages` are the operands', then the results'. `values` are the operands' offsets, then the numbers."""

    plan: KernelPlan
    storages: list[Storage]
    values: tuple[Number, ...]
    origin: Origin

    @property
    def outputs(self) -> list[Storage]:
        return self.storages[len(self.plan.call.operands) :]

    def ready(self) -> bool:
        return self.plan.runner.ready()

    def wait(self) -> None:
        self.plan.runner.wait()

    def run(self) -> None:
        try:
            self.plan.runner.run(self.storages, self.values)
            self.plan.has_run = True
            return
        except RunFailure as failure:
            cause, final = failure.cause, failure.wrote or isinstance(failure.cause, torch.OutOfMemoryError)
        try:
            if final:
                raise cause
            self._recover(cause)
        finally:
            del cause  # Its traceback holds this frame, and so the storages.

    def _recover(self, cause: Exception) -> None:
        """Repeats the call in PyTorch, which raises its own error if the call is to blame."""
        call, strict = self.plan.call, self.origin.strict
        stands_in = isinstance(cause, OnlyOnTarget)
        if strict and isinstance(cause, CompileError) and not stands_in:
            raise not_compiled(call.signature.name, cause)
        places = zip(self.storages, call.operands, self.values)
        tensors = [new_tensor(storage, operand.layout, int(offset)) for storage, operand, offset in places]
        args, kwargs = call.fill(tensors, self.values[len(tensors) :])
        with _default_dtype(call.ambient.default_dtype):
            if stands_in:
                results = host.run_on_host(call.signature, call.device, args, kwargs)
            else:
                results = host.fall_back(call.signature, call.device, args, kwargs, str(cause), strict)
        fresh = [value for value in flatten(results) if value is not None]
        for storage, layout, value in zip(self.outputs, self.plan.layouts, fresh):
            host.fill_storage(storage, layout, value)
