"""From what a user gives as `device` to the core's device."""

import torch

from .. import config, interrupts, locks, native
from ..core.device import Device
from .adapter import AdaptedDevice
from .base import TorchMLIREagerBackend
from .drivers import IREE_DEVICE_MAP, open_driver
from .iree import EagerModeIREELinalgOnTensorsBackend, IreeDevice

DeviceLike = str | torch.device | TorchMLIREagerBackend | None

_by_name: dict[tuple[object, ...], Device] = {}
_shared: dict[tuple[str, str], EagerModeIREELinalgOnTensorsBackend] = {}


def resolve(device: DeviceLike) -> Device:
    """A backend always gives the same device, and so does a name while `EAGER_IREE_LOWERING` stays as it is."""
    name = config.default_device() if device is None else device
    if type(name) is not str:
        return _device_of(name) or _resolve(name)
    key = name, config.default_lowering(), IREE_DEVICE_MAP.get(name.partition(":")[0])
    return _by_name.get(key) or _by_name.setdefault(key, _resolve(name))


def _device_of(backend: object) -> Device | None:
    """It is kept on the backend, so that both are freed together. A copy of a backend must not share it."""
    found: Device | None = getattr(backend, "_core_device", None)
    return found if found is not None and found.backend is backend else None


@interrupts.held
def _resolve(device: DeviceLike) -> Device:
    native.load()
    with locks.core:
        backend = device if isinstance(device, TorchMLIREagerBackend) else _named(device)
        found = _device_of(backend)
        if found is None:
            found = IreeDevice(backend) if isinstance(backend, EagerModeIREELinalgOnTensorsBackend) else None
            found = vars(backend)["_core_device"] = found or AdaptedDevice(backend)
        return found


def _named(device: object) -> TorchMLIREagerBackend:
    if device is not None and not isinstance(device, str | torch.device):
        raise TypeError(f"device must be a name or a TorchMLIREagerBackend instance, not {device!r}")
    name = open_driver(config.default_device() if device is None else str(device)).name
    key = name, config.default_lowering()
    if key not in _shared:
        _shared[key] = EagerModeIREELinalgOnTensorsBackend(*key)
    return _shared[key]
