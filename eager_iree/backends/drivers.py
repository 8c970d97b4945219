"""IREE's devices by name."""

from typing import TYPE_CHECKING

from .. import locks
from ..core.target import override
from ..errors import DeviceUnavailableError

if TYPE_CHECKING:
    from ..runtime.hal import Driver

IREE_DEVICE_MAP = {"cpu": "local-task", "vulkan": "vulkan", "cuda": "cuda", "gpu": "cuda"}

_drivers: dict[tuple[str, int], "Driver"] = {}


def open_driver(name: str) -> "Driver":
    """The one device of this name, such as ``cpu`` or ``vulkan:1``."""
    kind, colon, index = name.partition(":")
    if kind not in IREE_DEVICE_MAP or (colon and not index.isdecimal()):
        known = ", ".join(IREE_DEVICE_MAP)
        raise DeviceUnavailableError(f"unknown device {name!r}: use one of {known}, with an optional ':index'")
    with locks.core:
        key = IREE_DEVICE_MAP[kind], int(index or 0)
        if key not in _drivers:
            _drivers[key] = _open(*key)
        return _drivers[key]


def synchronize_drivers() -> None:
    for device in list(_drivers.values()):
        device.synchronize()


def _open(driver: str, index: int) -> "Driver":
    # IREE's runtime takes time to import, which plain PyTorch code should not pay.
    if driver != IREE_DEVICE_MAP["cpu"]:
        from ..runtime.gpu.discovery import open_gpu
        from .self_test import SelfTest

        gpu = open_gpu(driver, index)
        SelfTest(gpu).run()
        return gpu
    from ..runtime.cpu.driver import CpuDriver

    if index:
        raise DeviceUnavailableError(f"there is no device cpu:{index}; the one CPU device uses every core")
    return CpuDriver(override("cpu") or "host")
