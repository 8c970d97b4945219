"""Stands between PyTorch and the dispatcher, for `enable` and for tools that watch ops.

They share one state per thread rather than each being a mode, so that they nest in any order.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .. import interrupts
from ..accelerator import kernels as iree_device
from ..backends.resolving import DeviceLike, resolve
from ..compat import torch as internals
from ..compat.torch import Op
from ..core.device import Device
from ..dispatch.dispatcher import dispatch, signature_of
from ..dispatch.host import is_strided_cpu
from ..dispatch.reading import from_host, to_host
from ..dispatch.wrapper import DeviceTensor, Mode
from ..lowering.call import flatten
from . import guards
from .state import FunctionMode, setting, state

_aten = torch.ops.aten
# `Module.to` asks the second whether it may use the first.
_ASSIGNING = (torch.Tensor.data.__set__, internals.may_assign_data)  # type: ignore[attr-defined]
_MAKES_EMPTY = (_aten.empty.memory_format, _aten.new_empty.default)


class OpCall(NamedTuple):
    """An op that is about to run on `device`."""

    op: Op
    args: tuple
    kwargs: dict[str, Any]
    device: Device


# Gets a call and the function that runs it, and returns its results.
Watcher = Callable[[OpCall, Callable[[], Any]], Any]


@functools.cache
def _generator_state_shape() -> torch.Size:
    return torch.Generator().get_state().shape


def is_generator_state(tensor: torch.Tensor) -> bool:
    """`Generator.set_state` reads its argument's memory, and cannot be guarded."""
    return tensor.dtype is torch.uint8 and not tensor.is_nested and tensor.shape == _generator_state_shape()


def shares_an_array(memory: torch.UntypedStorage) -> bool:
    """Whether `from_numpy` made it, under `enable`."""
    return "shares_an_array" in vars(memory)


def _stays_on_host(op: Op, args: tuple, kwargs: dict[str, Any], tensors: list[torch.Tensor]) -> bool:
    """For a call without device tensors: whether `enable` must leave it to PyTorch."""
    device = kwargs.get("device")
    if (device is not None and device.type != "cpu") or not all(tensor.is_cpu for tensor in tensors):
        return True
    if op is _MAKES_EMPTY[0] and state.function not in (None, torch.empty) and len(args[0]) == 1:
        return True  # C++ code turns a list of numbers into a tensor by writing to this one's address.
    if op in _MAKES_EMPTY:
        # `torch.load`, unpickling and `deepcopy` make such a tensor, and then point it at a host storage.
        return list(args[-1]) == ([] if tensors else [0])
    if tensors and all(map(is_generator_state, tensors)):
        return True
    if op is _aten.lift_fresh.default:
        # `from_numpy` promises to share the array's memory, and its storage cannot be resized.
        if is_strided_cpu(args[0]) and not args[0].untyped_storage().resizable():
            vars(args[0].untyped_storage())["shares_an_array"] = True
            return True
        return not (is_strided_cpu(args[0]) and args[0].numel())
    if not tensors:
        return op.namespace != "aten" or op is _aten._efficientzerotensor.default
    return op.is_view or op is _aten._local_scalar_dense.default


class _Ops(Mode, internals.DispatchMode):
    @interrupts.held
    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if state.busy or not (state.device or state.watchers) or internals.is_tracing_ops():
            return op(*args, **kwargs)
        if any(map(_has_own_dispatch, types)):
            return NotImplemented  # The subclass goes first, and its own ops come here.
        tensors = [x for x in flatten((args, kwargs)) if isinstance(x, torch.Tensor)]
        if iree_device.takes(tensors, kwargs):
            return self._on_iree_device(op, args, kwargs)
        device = next((x._view.layout.device for x in tensors if isinstance(x, DeviceTensor)), None)
        if device is not None:
            run = functools.partial(op, *args, **kwargs)
        elif state.device is None or _stays_on_host(op, args, kwargs, tensors):
            with suspended():
                return op(*args, **kwargs)
        elif op is _aten.lift_fresh.default:
            device, run = state.device, functools.partial(from_host, state.device, args[0])
        else:
            device, run = state.device, functools.partial(dispatch, op, args, kwargs, state.device)
        expand = _expansion(op)
        if expand is not None:
            with self:
                return expand(*args, **kwargs)
        for watcher in state.watchers:
            run = functools.partial(watcher, OpCall(op, args, kwargs, device), run)
        state.busy = True
        try:
            return run()
        finally:
            state.busy = False

    def _on_iree_device(self, op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Watchers see the call on the wrapped tensors that stand in for the device's."""

        def watched(args: tuple, kwargs: dict[str, Any], device: Device, run: Callable[[], Any]) -> Any:
            for watcher in state.watchers:
                run = functools.partial(watcher, OpCall(op, args, kwargs, device), run)
            return run()

        if (expand := iree_device.expansion(op)) is not None:
            with self:
                return expand(*args, **kwargs)
        with suspended():
            return iree_device.run(op, args, kwargs, watched) if iree_device.computes(op) else op(*args, **kwargs)


class _WatchedOps(_Ops):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise Dynamo marks each function that it meets here as one never to compile.


def _has_own_dispatch(kind: Any) -> bool:
    return not issubclass(kind, DeviceTensor) and kind.__torch_dispatch__ is not internals.default_torch_dispatch


@functools.cache
def _expansion(op: Op) -> Callable[..., Any] | None:
    """In inference mode such ops arrive whole, and their parts must come here too."""
    return None if signature_of(op).rules else internals.implicit_kernel(op)


class _Functions(FunctionMode, torch.overrides.TorchFunctionMode):
    """Notes which function is running, and lets `plain.data = result` go on working, although a plain tensor
    cannot show device memory."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _ASSIGNING and isinstance(args[1], DeviceTensor) and not isinstance(args[0], DeviceTensor):
            args = args[0], to_host(args[1])
        if function is torch.asarray and args and torch.is_storage(args[0]):
            with suspended():  # So safetensors reads a file. The result would look like one of `from_numpy`.
                return function(*args, **(kwargs or {}))
        outer, state.function = state.function, function
        try:
            return function(*args, **(kwargs or {}))
        finally:
            state.function = outer


internals.hide_from_dynamo(_Ops.__torch_dispatch__)


@contextlib.contextmanager
def enable(device: DeviceLike = None) -> Iterator[None]:
    """Inside, this thread's new tensors and modules are made on an IREE device, and all its ops run there.

    Tensors that must share host memory stay plain (`from_numpy`, `torch.load`, and views of plain tensors);
    they are uploaded as operands. Tensors that were made inside stay on the device afterwards.
    """
    guards.install()
    with setting("device", resolve(device)), _Functions(), _Ops():
        yield


def suspended() -> contextlib.AbstractContextManager[None]:
    """Inside, `enable` and watchers leave every op alone."""
    return setting("busy", True)


@contextlib.contextmanager
def watch(watcher: Watcher) -> Iterator[None]:
    """Passes this thread's device ops through `watcher`, but not the ops that those are made of."""
    with setting("watchers", (*state.watchers, watcher)), _WatchedOps():
        yield
