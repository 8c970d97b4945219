"""IREE's devices by name."""

from typing import TYPE_CHECKING

from .. import locks, native
from ..core.target import override
from ..errors import DeviceUnavailableError
from . import recording

if TYPE_CHECKING:
    from ..runtime.hal import Driver

IREE_DEVICE_MAP = {"cpu": "local-task", "vulkan": "vulkan", "cuda": "cuda", "gpu": "cuda"}

# The one CPU device serves both: it runs a launch on the caller's thread, or shares it among `torch.get_num_threads()`.
_CPU_DRIVERS = ("local-task", "local-sync")
_GPU_DRIVERS = ("vulkan", "cuda")
_CPU_KEY = _CPU_DRIVERS[0], 0

_drivers: dict[tuple[str, int], "Driver"] = {}


def open_driver(name: str) -> "Driver":
    """The one device of this name, such as ``cpu`` or ``vulkan:1``."""
    kind, colon, index = name.partition(":")
    if kind not in IREE_DEVICE_MAP or (colon and not index.isdecimal()):
        known = ", ".join(IREE_DEVICE_MAP)
        raise DeviceUnavailableError(f"unknown device {name!r}: use one of {known}, with an optional ':index'")
    driver = IREE_DEVICE_MAP[kind]
    if driver not in (*_CPU_DRIVERS, *_GPU_DRIVERS):
        raise DeviceUnavailableError(
            f"IREE_DEVICE_MAP[{kind!r}] is {driver!r}, which is not a driver that this package has kernels for: "
            f"use one of {', '.join((*_CPU_DRIVERS, *_GPU_DRIVERS))}, and choose a device with a name like '{kind}:1'"
        )
    with locks.core:
        key = _CPU_DRIVERS[0] if driver in _CPU_DRIVERS else driver, int(index or 0)
        key = key if recording.disguise() is None else _CPU_KEY
        if key not in _drivers:
            _drivers[key] = _open(*key)
        return _drivers[key]


def has_open_gpu() -> bool:
    return any(driver in _GPU_DRIVERS for driver, _ in list(_drivers))


def lone_cpu() -> "Driver | None":
    """The CPU, if it is the only device that is open."""
    return _drivers.get(_CPU_KEY) if len(_drivers) == 1 else None


def synchronize_drivers() -> None:
    for device in list(_drivers.values()):
        device.synchronize()
    for device in list(_drivers.values()):
        device.raise_late_error()


def _open(driver: str, index: int) -> "Driver":
    # IREE's runtime takes time to import, which plain PyTorch code should not pay.
    if driver in _GPU_DRIVERS:
        from ..runtime.gpu.discovery import open_gpu
        from .self_test import SelfTest

        gpu = open_gpu(driver, index)
        SelfTest(gpu).run()
        return gpu
    if index:
        raise DeviceUnavailableError(f"there is no device cpu:{index}; the one CPU device uses every core")
    from ..runtime.cpu.native import NativeCpuDriver
    from ..runtime.cpu.portable import PortableCpuDriver

    core, cpu = native.load(), override("cpu") or "host"
    return PortableCpuDriver(cpu) if core is None else NativeCpuDriver(cpu, core)
