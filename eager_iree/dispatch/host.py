"""Runs an op in PyTorch: the fallback, random numbers, and error messages.

Callers finish the queue first.
"""

import contextlib
import contextvars
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .. import interrupts
from ..compat import torch as internals
from ..config import log
from ..core.device import Device
from ..core.storage import Layout, Storage, meta_of
from ..counters import counters
from ..errors import FallbackWarning, UnsupportedOpError
from ..lowering.call import Signature, flatten, substitute
from .transfer import byte_range, flat_span, lend_bytes, read_bytes, to_device, view_bytes, write_bytes
from .wrapper import DeviceTensor, new_tensor, rebind

_ALIGNMENT = 16
_OUR_MODULES = ("eager_iree", "torch")
_warned: set[str] = set()
_noted: contextvars.ContextVar[set[Signature] | None] = contextvars.ContextVar("fallbacks", default=None)


def is_strided_cpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def _copy_start(starts: Sequence[int]) -> int:
    """The byte from which to copy tensors of one storage, so that each starts on a whole element of the copy."""
    return min(starts) - (min(starts) % _ALIGNMENT if len(starts) > 1 else 0)


class Mirror:
    """Host copies of device tensors, which share memory where the originals do."""

    def __init__(
        self, values: Any, written: Sequence[Any] = (), overwritten: bool = False, lends: bool = False
    ) -> None:
        """The tensors `written` may be resized. If they are to be `overwritten`, they need not be downloaded.

        One that `lends` copies only those, if the device's memory is the host's, and results keep their memory.
        """
        self._lends = lends
        unread = written if overwritten else ()
        tensors = {id(x): x for x in flatten(values) if isinstance(x, DeviceTensor)}
        self._groups: dict[Storage, list[DeviceTensor]] = {}
        for tensor in tensors.values():
            self._groups.setdefault(tensor._view.storage, []).append(tensor)
        self._copies: dict[int, torch.Tensor] = {}
        self._ranges: dict[Storage, tuple[int, torch.Tensor]] = {}
        for storage, group in self._groups.items():
            starts = [tensor._view.offset * tensor.dtype.itemsize for tensor in group]
            start = _copy_start(starts)
            ends = [first + t._view.layout.nbytes for first, t in zip(starts, group) if t.numel()]
            stop = max(ends, default=start)
            extent = group[0]._view.layout.device, storage, start, stop
            is_written = any(tensor is x for tensor in group for x in written)
            if len(group) == 1 and group[0].nbytes == stop - start and any(group[0] is x for x in unread):
                data = torch.empty(stop - start, dtype=torch.uint8, device="cpu")
            elif is_written or not lends or (lent := lend_bytes(*extent)) is None:
                data = read_bytes(*extent)
            else:
                data = lent
            if is_written and not data.untyped_storage().resizable():
                data = data.clone()
            self._ranges[storage] = start, data
            for first, tensor in zip(starts, group):
                layout = tensor._view.layout
                copy = self._copies[id(tensor)] = view_bytes(data, layout, first - start)
                if layout.lazy is not None:
                    internals.set_lazy_flags(copy, *layout.lazy)
        self._users = self._count_users()

    def _count_users(self) -> int:
        return sum(internals.storage_users(data) for _, data in self._ranges.values()) if self._lends else 0

    def on_host(self, values: Any) -> Any:
        return substitute(values, lambda value: self._copies.get(id(value), value))

    def write_back(self, written: Sequence[Any]) -> None:
        """Carries changes to the copies of these tensors over to the device, new shapes included."""
        done: set[Storage] = set()
        for tensor in written:
            if not isinstance(tensor, DeviceTensor):
                continue
            storage, layout, _ = tensor._view
            copy, (start, data) = self._copies[id(tensor)], self._ranges[storage]
            if meta_of(copy) != layout.meta or copy.untyped_storage() is not data.untyped_storage():
                rebind(tensor, *to_device(layout.device, copy)._view)
            elif storage not in done:
                done.add(storage)
                write_bytes(layout.device, storage, start, data)

    def on_device(self, device: Device, results: Any, arguments: Any) -> Any:
        """The op's results as device tensors. Views of its operands stay views."""
        originals = {id(self._copies.get(id(x), x)): x for x in flatten(arguments) if isinstance(x, torch.Tensor)}
        owners = {id(data.untyped_storage()): (storage, start) for storage, (start, data) in self._ranges.items()}

        is_shared = self._count_users() > self._users
        taken = {id(x.untyped_storage()) for x in flatten(arguments) if is_plain(x)}

        def convert(value: Any) -> Any:
            if not isinstance(value, torch.Tensor) or id(value) in originals:
                return originals.get(id(value), value)
            if not is_strided_cpu(value) or internals.has_own_dispatch(value):
                # A sparse tensor may have been made around an operand's memory.
                return value.clone() if is_shared and not internals.has_own_dispatch(value) else value
            if internals.is_zero_tensor(value):
                value = torch.zeros(value.shape, dtype=value.dtype, device="cpu")
            if value.numel() and id(value.untyped_storage()) in owners:
                storage, start = owners[id(value.untyped_storage())]
                offset = start // value.dtype.itemsize + int(value.storage_offset())
                return new_tensor(storage, Layout.like(device, value), offset)
            is_new = id(value.untyped_storage()) not in taken
            taken.add(id(value.untyped_storage()))
            return to_device(device, value, given_up=self._lends and is_new)

        return substitute(results, convert)


def run_on_host(
    signature: Signature,
    device: Device,
    args: Any,
    kwargs: Any,
    overwrites: bool = False,
    on_success: Callable[[Any], None] = lambda results: None,
    lends: bool = False,
) -> Any:
    """With `overwrites`, the op does not read what it writes. `on_success` runs before anything changes."""
    written = signature.arguments(signature.written, args, kwargs)
    with internals.unobserved(), internals.resolving_lazy_views():
        mirror = Mirror((args, kwargs), written, overwrites, lends)
        host_args, host_kwargs = mirror.on_host((args, kwargs))
        results = interrupts.interruptible(lambda: signature.op(*host_args, **host_kwargs))
        on_success(results)
        mirror.write_back(written)
        return mirror.on_device(device, results, (args, kwargs))


def rehearse(signature: Signature, args: Any, kwargs: Any) -> tuple[Any, tuple, dict[str, Any]]:
    """Runs the call in PyTorch without changing any of its tensors, for the error that it raises.

    If there is none, gives its results and the copies that it ran on.
    """
    written = signature.arguments(signature.written, args, kwargs)
    with internals.unobserved():
        copies: dict[int, torch.Tensor] = {}
        plain = list(filter(is_plain, flatten((args, kwargs))))
        for tensor in filter(is_plain, written):
            copies |= _copied_together([tensor, *(other for other in plain if overlap(tensor, other))])
        args, kwargs = substitute((args, kwargs), lambda value: copies.get(id(value), value))
        args, kwargs = Mirror((args, kwargs), written).on_host((args, kwargs))
        return signature.op(*args, **kwargs), args, kwargs


def is_plain(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not isinstance(value, DeviceTensor) and is_strided_cpu(value)


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two plain tensors stretch over some of the same memory."""
    if a is b or a.untyped_storage() is not b.untyped_storage():
        return False
    starts, stops = zip(byte_range(a), byte_range(b))
    return max(starts) < min(stops)


def _copied_together(tensors: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
    """Copies of plain tensors of one storage, by their ids. They overlap as the originals do."""
    starts, stops = zip(*map(byte_range, tensors))
    first = _copy_start(starts)
    for tensor in tensors:
        flat_span(tensor)  # It raises if the storage is too short.
    data = tensors[0].untyped_storage()[first : max(stops)].clone()
    return {
        id(x): torch.empty(0, dtype=x.dtype, device="cpu").set_(
            data, (start - first) // x.itemsize, x.shape, x.stride()
        )
        for x, start in zip(tensors, starts)
    }


def fall_back(signature: Signature, device: Device, args: Any, kwargs: Any, reason: str, strict: bool) -> Any:
    """An invalid call raises PyTorch's error, strict or not, and is not counted."""
    name = signature.name
    if strict:
        rehearse(signature, args, kwargs)
        raise UnsupportedOpError(f"{name} cannot run on IREE: {reason}. Outside strict mode it runs in PyTorch.")

    def report(results: Any) -> None:
        # Before anything is written back, since a filter may turn the warning into an error.
        if name not in _warned:
            message = f"{name} runs in PyTorch, not on IREE: {reason}"
            warnings.warn(message, FallbackWarning, stacklevel=_depth_of_user_code())
            _warned.add(name)
        if (noted := _noted.get()) is not None:
            noted.add(signature)
        counters.fallbacks[name] += 1
        counters.fallback_reasons[name] = reason.splitlines()[0]
        log.info("%s ran in PyTorch: %s", name, reason)

    # Another library's op may keep its operands or its results. So may an op that writes a sparse tensor.
    written = signature.arguments(signature.written, args, kwargs)
    lends = signature.op.namespace == "aten" and all(isinstance(x, DeviceTensor) or is_plain(x) for x in written)
    return run_on_host(signature, device, args, kwargs, on_success=report, lends=lends)


@contextlib.contextmanager
def noting_fallbacks() -> Iterator[set[Signature]]:
    """Collects the ops that fall back on this thread."""
    noted: set[Signature] = set()
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


def _depth_of_user_code() -> int:
    """The caller's `stacklevel` for the first frame outside this package and PyTorch."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((depth for depth, name in enumerate(modules, 1) if name.split(".")[0] not in _OUR_MODULES), 1)


def forget_warnings() -> None:
    _warned.clear()


def fill_storage(storage: Storage, layout: Layout, value: DeviceTensor) -> None:
    """Gives a pending storage the values of `value`, laid out as was promised."""
    with internals.unobserved():
        result = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device="cpu")
        storage.data = layout.device.upload(flat_span(result.copy_(Mirror(value).on_host(value))))
