"""All that the core sees of a device."""

import struct
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, Self, TypeAlias

import numpy as np
import torch

from .program import Invoke, Program
from .source import AtenSource
from .spec import MAX_STORAGES, Kind, Number, Spec
from .storage import Storage
from .target import MAX_BINDINGS, Gpu

# A backend's own kind of array, which the core only passes around.
Array: TypeAlias = Any
# Runs a kernel whose scalars are in place. It returns the arrays that it wrote, unless it wrote them in place.
Launcher = Callable[[Sequence[Array]], Sequence[Array] | None]
# Calls an upstream module on its operands, and returns arrays for its results.
Invoker = Callable[[Sequence[Array | Number]], Sequence[Array]]
Lowering = Literal["tuned", "upstream"]

# Below this size a copy is quicker than borrowing, and waiting for the loan's end.
BORROW_BYTES = 1 << 18


_SUBNORMAL = struct.unpack("d", struct.pack("Q", 1))[0]


def flushes_subnormals() -> bool:
    """Whether this thread has called `torch.set_flush_denormal(True)`."""
    return not _SUBNORMAL


class Capabilities(NamedTuple):
    """`kinds` are the tuned kernels that a device runs, and `lowering` is the way that its ops take. With
    `host_memory`, its arrays have addresses on the host.

    `gpu` has a GPU's limits. If IREE can reach only part of its memory, that is `reachable_bytes`. A device that
    `defers_checks` reports an index that is out of range at the next read, rather than wait for the guard.
    """

    kinds: frozenset[Kind]
    host_memory: bool = False
    float64: bool = True
    lowering: Lowering = "tuned"
    gpu: Gpu | None = None
    reachable_bytes: int | None = None
    defers_checks: bool = False

    @property
    def max_storages(self) -> int:
        """How many to gather in one kernel, which also binds its scalars and its scratch. Every ordinary GPU gets
        CUDA's number, and so the same kernels."""
        return MAX_STORAGES if self.gpu is None else min(self.gpu.max_bindings, *MAX_BINDINGS.values()) - 2

    @property
    def quantized(self) -> bool:
        """Whether its products read integer weights as they are."""
        return "quantized" in self.kinds and self.lowering == "tuned"


class Kernel(Protocol):
    """The code for one source, which may still be with the compiler."""

    @property
    def source(self) -> Spec | AtenSource:
        """What was really compiled, which a backend may have changed."""

    def ready(self) -> bool: ...

    def wait(self) -> None:
        """Returns once it is ready, or has failed to compile. Signal handlers may run meanwhile."""


class TunedKernel(Kernel, Protocol):
    @property
    def source(self) -> Spec: ...

    def bind(self, scalars: Sequence[Number]) -> Launcher:
        """Raises `CompileError`."""


class UpstreamKernel(Kernel, Protocol):
    @property
    def source(self) -> AtenSource: ...

    def invoker(self, step: Invoke) -> Invoker:
        """It takes the slots' arrays in whatever shape they have. It, and this, may raise `CompileError`."""


class RunFailure(Exception):
    """A program stopped because of `cause`. Unless it `wrote`, its operands are as they were."""

    def __init__(self, cause: Exception, wrote: bool) -> None:
        super().__init__(str(cause))
        self.cause, self.wrote = cause, wrote


class CheckFailed(Exception):
    """A guard found a bad value. The message is the guard's reason."""


class Runner(Protocol):
    """A program that has been loaded on a device."""

    program: Program

    def kernels(self) -> list[Kernel]:
        """One for each launch and invocation. Raises `CompileError`."""

    def ready(self) -> bool:
        """Whether it would run without waiting for a compiler."""

    def wait(self) -> None: ...

    def run(self, storages: Sequence[Storage], values: tuple[Number, ...]) -> None:
        """Raises `RunFailure` for a guard, a compile error or a lack of memory."""


class Device(Protocol):
    """`backend` is what users know it by. Devices with the same `memory` can use each other's arrays.

    If it `replays`, the native core may allocate, transfer and launch on it without asking.
    """

    capabilities: Capabilities
    backend: Any
    memory: object
    replays: bool

    def load(self, program: Program) -> Runner:
        """Starts the compiles that the program needs."""

    def allocator(self, length: int, dtype: torch.dtype) -> Callable[[], Array]:
        """A function that makes flat arrays, whose contents do not matter."""

    def upload(self, flat: torch.Tensor) -> Array: ...

    def borrow(self, flat: torch.Tensor) -> Array | None:
        """An array over a tensor's own memory, if there can be one. If the tensor has another user, see `Loans`."""

    def download(self, array: Array, start: int, stop: int) -> torch.Tensor:
        """A uint8 tensor that owns a copy of this range of bytes."""

    def overwrite(self, array: Array, start: int, data: torch.Tensor) -> Array:
        """Puts the bytes `data` at byte `start`, and returns the array, or a new one to be used in its place."""

    def is_set(self, flag: Array) -> bool:
        """Whether the int32 that an array starts with is not zero."""

    def shaped(self, array: Array, shape: tuple[int, ...], dtype: torch.dtype) -> Array | None:
        """The start of an array in another shape, if the two can share memory."""

    def host_memory(self, array: Array) -> np.ndarray | None:
        """The array's own bytes, if the host can address them."""

    def synchronize(self) -> None:
        """Waits for all launches so far."""


class Loans:
    """A block in which launches may read plain tensors where they lie. It ends only when they no longer do."""

    def __init__(self, device: Device) -> None:
        self._device, self._lent = device, False

    def __enter__(self) -> Self:
        return self

    def array(self, flat: torch.Tensor) -> Array:
        """The tensor's values, for use inside the block."""
        array = self._device.borrow(flat) if flat.nbytes >= BORROW_BYTES else None
        self._lent |= array is not None
        return self._device.upload(flat) if array is None else array

    def __exit__(self, *error: object) -> None:
        if self._lent:
            self._device.synchronize()
