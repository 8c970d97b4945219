"""`device`, and what its first call registers with PyTorch."""

import copy
import functools

import torch

from .. import control, interrupts, locks, native
from ..backends.resolving import DeviceLike, resolve
from ..compat import torch as internals
from ..compiler import bundled
from ..core.device import Device
from ..dispatch import draws
from ..errors import DeviceUnavailableError
from ..ops.own import define_own_ops
from . import autocast, kernels, libraries, memory, random, recurrent, torch_iree
from .indices import TYPE, core, devices, index_in_graph, index_of, is_ours


@interrupts.held
def device(name_or_backend: DeviceLike = None) -> torch.device:
    """The `torch.device` for an IREE device, to use as in `model.to(device)` and `torch.zeros(3, device=device)`.

    It takes what `wrap` does, and gives each name or backend an index of the type ``iree``. The default one
    (`EAGER_IREE_DEVICE`, or ``cpu``) has index 0. The first call registers the type and `torch.iree`, and makes it
    the process's accelerator. Raises `DeviceUnavailableError`.
    """
    if isinstance(name_or_backend, str | torch.device) and str(name_or_backend).partition(":")[0] == TYPE:
        device()
        return torch.device(TYPE, index_of(name_or_backend))
    wanted = resolve(name_or_backend)
    with locks.core:
        if not devices:
            with bundled.opening_in_reserve():
                start(None)
        known = (index for index, found in enumerate(devices) if found.backend is wanted.backend)
        index = next(known, None)
        return torch.device(TYPE, _add(wanted) if index is None else index)


def start(default: DeviceLike) -> None:
    """Registers the type, with this as ``iree:0``."""
    found = resolve(default)
    _register()
    _add(found)


def _add(wrapped: Device) -> int:
    """The copy shares the backend, its memory and its kernels."""
    own = copy.copy(wrapped)
    own.capabilities = own.capabilities._replace(defers_checks=own.capabilities.gpu is not None)
    index = core().add_device(own)
    devices.append(own)
    draws.own_generators[own] = random.draw
    torch_iree._seed_new(index)
    return index


@functools.cache
def _register() -> tuple[torch.library.Library, ...]:
    """The registrations last as long as the result, which the cache holds."""
    if native.core is None:
        raise DeviceUnavailableError(
            f"device() needs the native core, which is not in use: {native.absence}. wrap() works without it."
        )
    if (taken := internals.custom_device_type()) is not None:
        raise DeviceUnavailableError(
            f"PyTorch has room for one device type from outside, and {taken!r} has taken it. wrap() needs none."
        )
    internals.keep_backward_on_its_thread()
    own_ops = random.define_op(), *define_own_ops()
    core().register_device_type(kernels.decide, memory.allocate, memory.grow, control.synchronize)
    internals.name_custom_device(TYPE, torch_iree)
    internals.print_from_host(is_ours)
    internals.divert_inductor(lambda graph: index_in_graph(graph) is not None, "eager_iree")
    library = torch.library.Library("aten", "IMPL")
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        library.impl("_has_compatible_shallow_copy_type", kernels.may_share_data, key)
        library.impl("tensor_split.tensor_indices_or_sections", kernels.split_at, key)
    recurrent.register(library)
    autocast.register(library)
    libraries.register()
    return library, *own_ops
