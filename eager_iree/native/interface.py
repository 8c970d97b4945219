"""The functions of `src/module.cpp`."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NewType, Protocol

import torch

from ..core.spec import Number
from ..core.storage import Storage

# A capsule that holds a block of the CPU's memory.
Handle = NewType("Handle", object)


class Route(enum.IntEnum):
    """How the core runs an op's calls. `src/dispatch.h` explains each."""

    PLANNED, VIEW, READ, IMPLICIT, IMPLICIT_ALIASING, EXPLICIT = range(6)


class Way(enum.IntEnum):
    """How the `iree` device runs an op. `src/device.h` explains each."""

    PLANNED, CPU_KERNEL, DEFINITION = range(3)


class Joining(enum.IntEnum):
    """When an op joins the open region. `src/plan.h` explains each."""

    NEVER, WITH_FUSE, IF_FED, ALWAYS = range(4)


class Return(enum.IntEnum):
    """What an op returns in one place: nothing, a new tensor, a list of new tensors, or one of its arguments."""

    UNDEFINED, RESULT, RESULTS, ARGUMENT = range(4)


# A patch's dtype by its number in `src/program.h`. None stands for an offset.
PATCH_KINDS = (None, torch.bool, torch.int32, torch.int64, torch.float32, torch.float64)


class NativeLaunch(Protocol):
    def issue(self, blocks: list[Handle]) -> None: ...


class NativeProgram(Protocol):
    """The first four methods each append a step."""

    def allocate(self, slot: int, nbytes: int) -> None: ...
    def launch(self, launch: NativeLaunch) -> None: ...
    def check(self, slot: int) -> None: ...
    def release(self, slot: int) -> None: ...
    def fits(self) -> bool: ...
    def run(self, storages: Sequence[Storage], values: Sequence[Number]) -> bool: ...


class Core(Protocol):
    __file__: str
    ABI_VERSION: int

    def configure_pool(self, large: int, classes: int, slack_bytes: int, max_idle: int, slack: float, /) -> None: ...
    def take_block(self, nbytes: int, for_host: bool, /) -> Handle | None: ...
    def foreign_block(self, address: int, owner: object, /) -> Handle: ...
    def block_extent(self, block: Handle, /) -> tuple[int, int]: ...
    def pool_bytes(self) -> tuple[int, int]: ...

    def configure_ring(self, scratch_bytes: int, pause_openmp: int, /) -> None: ...
    def synchronize(self) -> None: ...
    def awake_workers(self) -> int: ...
    def Launch(
        self,
        kernel: int,
        tiles: int,
        threads: int,
        microseconds: float,
        slots: Sequence[int],
        words: bytes,
        patches: Sequence[tuple[int, int, int]],
        /,
    ) -> NativeLaunch: ...
    def Program(
        self, operands: int, results: int, slots: int, written: Sequence[int], threads: int, /
    ) -> NativeProgram: ...

    def region_is_open(self) -> bool: ...
    def add_to_region(
        self, plan: object, operands: int, storages: Sequence[Storage], values: Sequence[Number], origin: tuple, /
    ) -> bool: ...
    def run_region(self) -> bool: ...
    def hand_over_region(self) -> tuple[Any, list[Storage | None], list[int], list[Number], tuple]: ...
    def region_handed_over(self) -> None: ...

    def new_tensor(
        self, storage: Storage, shape: Sequence[int], strides: Sequence[int], offset: int, dtype: torch.dtype, /
    ) -> Any: ...
    def storage_of(self, tensor: torch.Tensor, /) -> Storage: ...
    def from_host(self, tensor: torch.Tensor, device: object, /) -> Any: ...
    def to_host(self, tensor: torch.Tensor, /) -> torch.Tensor | None: ...

    def connect(self, *shared: object) -> None: ...
    def intercept(self, name: str, overload: str, route: Route, dynamic: Sequence[bool], /) -> None: ...
    def teach(
        self,
        name: str,
        overload: str,
        storages: Sequence[Storage | None],
        plan: object,
        results: Sequence[tuple[Sequence[int], Sequence[int], torch.dtype, int]],
        returns: Sequence[tuple[Return, int]],
        numbers: Sequence[int],
        joining: Joining,
        program: NativeProgram | None,
        /,
    ) -> None: ...
    def forget_plans(self) -> None: ...

    def register_device_type(
        self,
        way_of: Callable[[str, str], tuple[Way, Callable[[tuple, dict[str, Any]], object]]],
        allocate: Callable[[Any, int], Storage],
        grow: Callable[[Storage, int], None],
        synchronize: Callable[[], None],
        /,
    ) -> None: ...
    def add_device(self, device: object, /) -> int: ...
    def default_generator(self, index: int, /) -> torch.Generator: ...
    def place_of(self, tensor: torch.Tensor, /) -> tuple[Storage, int]: ...
    def new_device_tensor(
        self,
        storage: Storage,
        shape: Sequence[int],
        strides: Sequence[int],
        offset: int,
        dtype: torch.dtype,
        index: int,
        /,
    ) -> torch.Tensor: ...
    def show(
        self,
        tensor: torch.Tensor,
        storage: torch.UntypedStorage,
        shape: Sequence[int],
        strides: Sequence[int],
        offset: int,
        /,
    ) -> None: ...
