"""Finds the tensors that an object can reach, and moves them between the host and a device where they stand."""

import gc
import sys
import types
import weakref
from collections.abc import Iterable, Iterator

import torch

from ..compat import torch as internals
from ..core.device import Device
from ..core.storage import Layout
from ..dispatch.reading import from_host
from ..dispatch.transfer import byte_range
from ..dispatch.wrapper import new_tensor
from .memory import relabelled_as


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _neighbours(value: object, through_code: bool) -> Iterable[object]:
    kind = type(value)
    if issubclass(kind, types.ModuleType | types.FrameType) or (not through_code and issubclass(kind, type)):
        return ()
    if not isinstance(value, types.FunctionType):
        return gc.get_referents(value)
    if not through_code:
        return ()
    # Libraries keep no data of the user's in their globals, and following those would visit most of the process.
    is_installed = value.__code__.co_filename.startswith((sys.prefix, sys.base_prefix, "<frozen"))
    used = [] if is_installed else [value.__globals__.get(name) for name in _names(value.__code__)]
    return value.__closure__, value.__defaults__, value.__kwdefaults__, *used


def tensors_in(root: object, through_code: bool = False) -> list[torch.Tensor]:
    """With `through_code`, also those that its functions and methods capture or name."""
    seen, waiting = {id(root): root}, [root]
    while waiting:
        for value in filter(gc.is_tracked, _neighbours(waiting.pop(), through_code)):
            if id(value) not in seen:
                seen[id(value)] = value
                waiting.append(value)
    return [value for value in seen.values() if issubclass(type(value), torch.Tensor)]  # type: ignore[misc]


def move_in_place(tensors: Iterable[torch.Tensor], device: Device) -> None:
    """Turns plain leaves into device tensors, for all who hold them. Those that share a storage still do."""
    groups: dict[torch.UntypedStorage, list[torch.Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.untyped_storage(), []).append(tensor)
    with internals.unobserved():
        while groups:
            memory, group = groups.popitem()
            if not all(map(internals.is_held_only_by_python, group)):
                continue
            # One tensor may be a small part of a mapped file.
            whole = group[0] if len(group) == 1 else torch.empty(0, dtype=group[0].dtype, device="cpu").set_(memory)
            # Tied weights may come one at a time.
            known = vars(memory).setdefault("moved_ranges", weakref.WeakValueDictionary())
            place = device, byte_range(whole)
            storage = known[place] = known.get(place) or from_host(device, whole)._view.storage
            for tensor in group:
                offset = int(tensor.storage_offset() - whole.storage_offset())
                with torch.inference_mode(tensor.is_inference()):
                    moved = relabelled_as(new_tensor(storage, Layout.like(device, tensor), offset), tensor)
                internals.move_hooks(tensor, moved)
                internals.exchange(tensor, moved)
