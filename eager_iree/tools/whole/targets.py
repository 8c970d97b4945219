"""What a whole graph is compiled for, which need not be a device of this machine."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from ...backends.drivers import IREE_DEVICE_MAP
from ...backends.iree import IreeDevice
from ...backends.resolving import DeviceLike, resolve
from ...compiler.flags import as_flags, with_flags
from ...core.target import Gpu, Target, cpu_target, gpu_target, override
from ...errors import DeviceUnavailableError, EagerIREEError
from ...runtime.gpu.discovery import with_settings

# What is assumed of a GPU that cannot be asked. Vulkan promises less than CUDA.
_UNSEEN = {"cuda": Gpu("sm_60"), "vulkan": Gpu(without=("f64",), shared_bytes=16 << 10, index_bits=32)}
# Settings that say what a Vulkan device has beyond that. A device that can be asked needs none.
_VULKAN_EXTRAS: dict[str, dict[str, Any]] = {
    "with=f64": {"without": ()},
    "special_floats=32": {"special_floats": (32,)},
    "special_floats=64": {"special_floats": (64,)},
    "special_floats=32+64": {"special_floats": (32, 64)},
    "nvidia": {"without": (), "special_floats": (32, 64), "shared_bytes": 48 << 10},
}
_MACHINES = ("x86_64", "aarch64")


class Destination(NamedTuple):
    """`device` runs the `target`'s code. If there is none, `absence` says why."""

    name: str
    target: Target
    device: IreeDevice | None
    absence: str = ""

    def present(self) -> IreeDevice:
        if self.device is None:
            raise DeviceUnavailableError(f"a module that is built for {self.name} can only be saved: {self.absence}")
        return self.device


def iree_device(name: DeviceLike) -> IreeDevice:
    device = resolve(name)
    if not isinstance(device, IreeDevice):
        raise EagerIREEError(f"whole modules are compiled by IREE, and {device.backend!r} is not an IREE backend")
    return device


def named_target(name: str) -> Target:
    """A kind of device, and after a colon what its ``EAGER_IREE_*_TARGET`` would hold, as in ``cuda:sm_80``."""
    kind, _, settings = str(name).partition(":")
    if kind == "cpu":
        machine, _, processor = settings.partition(":")
        if machine not in _MACHINES:
            return cpu_target(settings or override(kind) or "generic")
        target = cpu_target(processor or "generic")
        return target._replace(flags=(*target.flags, f"--iree-llvmcpu-target-triple={machine}-unknown-linux-gnu"))
    if kind not in _UNSEEN:
        raise ValueError(f"target must be cpu, vulkan or cuda, with settings as in 'cuda:sm_80', not {name!r}")
    gpu, rest = _UNSEEN[kind], []
    for setting in (settings or override(kind)).replace(" ", "").split(","):
        if kind == "vulkan" and setting in _VULKAN_EXTRAS:
            gpu = gpu._replace(**_VULKAN_EXTRAS[setting])
        else:
            rest.append(setting)
    return gpu_target(kind, with_settings(kind, gpu, ",".join(rest), f"the target {name!r}"))


def destination(device: DeviceLike, target: str | None, iree_flags: Iterable[str] | str | None) -> Destination:
    """A GPU that is named as `device`, and is missing, counts as a `target`."""
    flags, absence = as_flags(iree_flags), "to run it, give `device` in place of `target`"
    if target is None:
        try:
            found = iree_device(device)
            return Destination(found.driver.name, with_flags(found.target, flags), found)
        except DeviceUnavailableError as error:
            target, absence = IREE_DEVICE_MAP.get(device) if isinstance(device, str) else None, str(error)
            if target not in _UNSEEN:
                raise
    assert target is not None
    return Destination(target, with_flags(named_target(target), flags), None, absence)
