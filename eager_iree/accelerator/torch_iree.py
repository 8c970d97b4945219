"""`torch.iree`: what `torch.cuda` is to CUDA. Wherever a device is optional, it defaults to the current one."""

import contextlib
from collections.abc import Iterable
from typing import TypeAlias

import torch

from .. import control
from . import indices

DeviceLike: TypeAlias = torch.device | str | int | None

# Checkpointing saves the generator only of a device whose module says this.
_initialized = True
# A device that is opened later starts from the last seed that all were given.
_common_seed: int | None = None


def is_available() -> bool:
    return True


is_initialized = is_available


def init() -> None:
    """Does nothing: `eager_iree.device` has done it all."""


def _is_in_bad_fork() -> bool:
    """`torch.manual_seed` asks this. Seeding touches no device, so it is safe in a forked child too."""
    return False


def device_count() -> int:
    return len(indices.devices)


def current_device() -> int:
    return indices.index_of(None)


def set_device(device: DeviceLike) -> None:
    """Makes plain ``"iree"`` mean this device, on this thread."""
    torch.accelerator.set_device_index(indices.index_of(device))


class device(torch.accelerator.device_index):
    """A block inside which plain ``"iree"`` means this device."""

    def __init__(self, device: DeviceLike) -> None:
        super().__init__(None if isinstance(device, int) and device < 0 else indices.index_of(device))


def get_device_name(device: DeviceLike = None) -> str:
    backend = indices.devices[indices.index_of(device)].backend
    return f"IREE {getattr(backend, 'device', type(backend).__name__)}"


def synchronize(device: DeviceLike = None) -> None:
    """Finishes all pending work, on the other devices too."""
    indices.index_of(device)
    control.synchronize()


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def Stream(device: DeviceLike = None, priority: int = 0) -> torch.Stream:
    """A device has one stream, so this is the current one."""
    return current_stream(device)


def current_stream(device: DeviceLike = None) -> torch.Stream:
    return torch.accelerator.current_stream(indices.index_of(device))


default_stream = current_stream
set_stream = torch.accelerator.set_stream


def stream(stream: torch.Stream | None) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if stream is None else device(stream.device)


def Event(enable_timing: bool = False, blocking: bool = False) -> torch.Event:
    return torch.Event(indices.TYPE, enable_timing=enable_timing, blocking=blocking)


def _generator(device: DeviceLike) -> torch.Generator:
    return indices.core().default_generator(indices.index_of(device))


def _seed_new(index: int) -> None:
    _generator(index).manual_seed(torch.initial_seed() if _common_seed is None else _common_seed)


def manual_seed(seed: int) -> None:
    _generator(None).manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    global _common_seed
    for index in range(device_count()):
        _generator(index).manual_seed(int(seed))
    _common_seed = int(seed)


def seed() -> None:
    _generator(None).seed()


def seed_all() -> None:
    manual_seed_all(_generator(None).seed())


def initial_seed() -> int:
    return _generator(None).initial_seed()


def get_rng_state(device: DeviceLike = None) -> torch.Tensor:
    return _generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = None) -> None:
    _generator(device).set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def memory_stats(device: DeviceLike = None) -> dict[str, int]:
    return torch.accelerator.memory_stats(indices.index_of(device))


def memory_allocated(device: DeviceLike = None) -> int:
    """The bytes that the device's tensors hold. Kernels' temporaries and idle blocks are not counted."""
    return memory_stats(device)["allocated_bytes.all.current"]


def max_memory_allocated(device: DeviceLike = None) -> int:
    return memory_stats(device)["allocated_bytes.all.peak"]


memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    torch.accelerator.reset_peak_memory_stats(indices.index_of(device))


def reset_accumulated_memory_stats(device: DeviceLike = None) -> None:
    torch.accelerator.reset_accumulated_memory_stats(indices.index_of(device))


def empty_cache() -> None:
    """Gives the CPU device's idle memory back to the system."""
    torch.accelerator.empty_cache()
