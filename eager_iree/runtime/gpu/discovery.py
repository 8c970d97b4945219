"""Finds GPUs, and opens one with the target that its properties call for."""

import contextlib
import functools
from typing import Any

import iree.runtime as rt

from ...compat import iree_runtime
from ...core.target import MAX_BINDINGS, Gpu, override, override_variable
from ...errors import DeviceUnavailableError, EagerIREEError
from ..hal import HalDevice, keep_forever
from . import cuda_info, vulkan_info
from .driver import GpuDriver, claim_driver

_INSTALL = {
    "vulkan": "Install Vulkan's loader and a Vulkan 1.3 driver (on Debian: libvulkan1, and mesa-vulkan-drivers or "
    "your vendor's); `vulkaninfo --summary` should list a device.",
    "cuda": "Install NVIDIA's driver, which supplies libcuda.so.1; `nvidia-smi` should list a device.",
}
_NUMBERS = ("subgroup_size", "shared_bytes", "max_bindings", "max_buffer_bytes", "loop_limit")
_OPTIONAL_TYPES = {"f64", "i16", "i8"}
# How IREE marks a device that it lists, but will not open for want of Vulkan 1.3.
_TOO_OLD = " [below baseline]"


@functools.cache
def _driver(kind: str) -> rt.HalDriver:
    if kind == "cuda":
        cuda_info.expose_driver()
    return keep_forever(iree_runtime.create_hal_driver(kind))


def list_gpus(kind: str) -> list[dict[str, Any]]:
    """IREE's record of each ``vulkan`` or ``cuda`` device that it can open. There is at least one."""
    claim_driver(kind)
    try:
        found = _driver(kind).query_available_devices()
    except (RuntimeError, ValueError) as error:
        raise DeviceUnavailableError(f"the {kind} driver is not available. {_INSTALL[kind]}\n{error}") from None
    if not (usable := [record for record in found if not record["name"].endswith(_TOO_OLD)]):
        others = "".join(f"\nToo old: {record['name'].removesuffix(_TOO_OLD)}" for record in found)
        raise DeviceUnavailableError(f"the {kind} driver found no device. {_INSTALL[kind]}{others}")
    return usable


def overridden(kind: str, gpu: Gpu) -> Gpu:
    return with_settings(kind, gpu, override(kind), override_variable(kind))


def with_settings(kind: str, gpu: Gpu, settings: str, origin: str) -> Gpu:
    """Applies settings such as ``sm_80`` or ``without=f64+i8,max_bindings=8``, which came from `origin`."""
    for setting in filter(None, settings.replace(" ", "").split(",")):
        name, _, value = setting.partition("=")
        lacking = set(filter(None, value.split("+")))
        if kind == "cuda" and setting in cuda_info.ARCHITECTURES:
            gpu = gpu._replace(arch=setting)
        elif name == "without" and lacking <= _OPTIONAL_TYPES:
            gpu = gpu._replace(without=tuple(sorted(lacking.union(gpu.without))))
        elif name in _NUMBERS and value.isdecimal():
            gpu = gpu._replace(**{name: int(value)})  # type: ignore[arg-type]
        else:
            known = [*(cuda_info.ARCHITECTURES if kind == "cuda" else ()), "without=f64+i16+i8"]
            known += [f"{number}=N" for number in _NUMBERS]
            raise EagerIREEError(f"{origin} has the setting {setting!r}: use {', '.join(known)}")
    return gpu._replace(max_bindings=min(gpu.max_bindings, MAX_BINDINGS[kind]))


def open_gpu(kind: str, index: int) -> GpuDriver:
    found = list_gpus(kind)
    if index >= len(found):
        present = ", ".join(f"{kind}:{i} ({record['name']})" for i, record in enumerate(found))
        raise DeviceUnavailableError(f"there is no device {kind}:{index}; this machine has {present}")
    name, record = f"{kind}:{index}" if index else kind, found[index]
    # Both of IREE's drivers number their devices from one, in the order of the native API.
    ordinal = record["device_id"] - 1
    activate = functools.partial(cuda_info.current, ordinal) if kind == "cuda" else contextlib.nullcontext
    try:
        gpu = overridden(kind, (cuda_info if kind == "cuda" else vulkan_info).describe(ordinal))
        with activate():
            hal_device = HalDevice(_driver(kind), lambda driver: driver.create_device(record["device_id"]))
        reachable_bytes = None if kind == "cuda" else vulkan_info.reachable_bytes(ordinal)
        return GpuDriver(name, record["name"], hal_device, gpu, activate, reachable_bytes)
    except EagerIREEError:
        raise
    except (OSError, RuntimeError, ValueError) as error:
        raise DeviceUnavailableError(f"{name} ({record['name']}) cannot be used. {_INSTALL[kind]}\n{error}") from error
