"""The tensor that users hold."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch

from .. import interrupts
from ..backends.base import TorchMLIREagerBackend
from ..backends.resolving import resolve
from ..compat import torch as internals
from ..control import synchronize
from ..core import dtypes
from ..core.storage import usable
from ..counters import counters
from ..dispatch.custom import refuse_memory
from ..dispatch.dispatcher import dispatch
from ..dispatch.reading import to_host
from ..dispatch.wrapper import DeviceTensor, new_tensor, rebind, whole_tensor
from . import labels, memory
from .moves import move_tensor
from .state import process


class TorchMLIRTensor(DeviceTensor):
    """A tensor whose values live on an IREE device, and whose ops run there.

    `TorchMLIRTensor(x)` is `wrap(x)` for a tensor; it also takes a `DeviceArray`, which it copies. It
    reports the device ``cpu``, so that it mixes with plain tensors and code needs no change.
    """

    __torch_function__ = internals.no_torch_function  # type: ignore[assignment]

    @interrupts.held
    def __new__(
        cls, elem: Any, device: Any = None, *, backend: Any = None, requires_grad: bool | None = None
    ) -> TorchMLIRTensor:
        device = device if backend is None else backend
        if not isinstance(elem, torch.Tensor):
            if not hasattr(elem, "to_host") and not isinstance(device, TorchMLIREagerBackend):
                raise TypeError(f"TorchMLIRTensor takes a tensor or a DeviceArray, not {type(elem).__name__}")
            device = resolve(device).backend
            with internals.unobserved():
                found = device.get_torch_metadata(elem, {"requires_grad": bool(requires_grad)})
                values = device.transfer_from_device_to_torch(elem).reshape(-1)
                elem = values.as_strided(found.size, found.strides, found.storage_offset)
        tensor = move_tensor(elem, device)
        return tensor if requires_grad is None else tensor.requires_grad_(requires_grad)  # type: ignore[return-value]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if len(types) > 1 and not all(issubclass(kind, DeviceTensor) for kind in types):
            return NotImplemented
        return dispatch(op, args, kwargs or {})

    @property
    def backend(self) -> TorchMLIREagerBackend:
        return self._view.layout.device.backend

    @property
    @interrupts.held
    def elem(self) -> Any:
        """The tensor's value as a device array of its shape: a `DeviceArray`, on an IREE backend."""
        with torch.no_grad():
            dense = self.detach().resolve_conj().resolve_neg()
            if not dense.is_contiguous() or dense.storage_offset() or self._view.storage.exported is not None:
                dense = dense.clone(memory_format=torch.contiguous_format)
        synchronize()
        array = self._view.layout.device.shaped(usable(dense._view.storage.data), tuple(self.shape), self.dtype)  # type: ignore[attr-defined]
        with internals.unobserved():
            return self.backend.transfer_from_torch_to_device(to_host(self)) if array is None else array

    @property  # type: ignore[override]
    def data(self) -> torch.Tensor:
        return internals.get_data(self)

    @data.setter
    @interrupts.held
    def data(self, value: torch.Tensor) -> None:
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(value).__name__}")
        if not isinstance(value, DeviceTensor):
            value = move_tensor(value.detach(), self._view.layout.device.backend)
        rebind(self, *value._view)  # type: ignore[attr-defined]

    def _read(self) -> torch.Tensor:
        counters.host_reads += 1
        return to_host(self)

    def tolist(self) -> Any:
        return self._read().tolist() if internals.is_unobserved() else self._list_unobserved()

    @interrupts.held
    def _list_unobserved(self) -> Any:
        with internals.unobserved():
            return self._read().tolist()

    @interrupts.held
    def numpy(self, *, force: bool = False) -> Any:
        """A copy. Only under `run`, whose script takes the tensor for a plain one, does the array share its values."""
        refuse_memory()
        if process.runs_script:
            counters.host_reads += 1
            return memory.array(self, force)
        with internals.unobserved():
            return self._read().requires_grad_(self.requires_grad).numpy(force=force)

    def __dlpack__(self, **kwargs: Any) -> Any:  # type: ignore[override]
        refuse_memory()
        if not process.runs_script:
            if kwargs.get("copy") is False:
                raise BufferError("a tensor on an IREE device can only be exported as a copy")
            return self._read().requires_grad_(self.requires_grad).__dlpack__(**kwargs)
        counters.host_reads += 1
        plain = memory.alias(self)
        with internals.unobserved():
            return plain.__dlpack__(**kwargs)

    def untyped_storage(self) -> torch.UntypedStorage:
        refuse_memory()
        return memory.storage_object(self._view.storage, self._view.layout.device)

    def data_ptr(self) -> int:
        start = self.untyped_storage().data_ptr()
        return start + self._view.offset * self.dtype.itemsize if self.numel() else 0

    const_data_ptr = data_ptr

    def share_memory_(self) -> TorchMLIRTensor:
        memory.share_between_processes(self._view.storage, self._view.layout.device)
        return self

    def is_shared(self) -> bool:
        return memory.is_between_processes(self._view.storage)

    def _update_on_host(self, method: Callable[..., Any], *args: Any) -> Any:
        refuse_memory()
        if self.requires_grad:
            raise RuntimeError(f"Can't call {method.__name__}() on Variable that requires grad. Detach it first.")
        return self.copy_(method(self._read(), *(x._read() if isinstance(x, TorchMLIRTensor) else x for x in args)))

    def apply_(self, function: Callable[..., Any]) -> Any:
        return self._update_on_host(torch.Tensor.apply_, function)

    def map_(self, other: torch.Tensor, function: Callable[..., Any]) -> Any:  # type: ignore[override]
        return self._update_on_host(torch.Tensor.map_, other, function)

    def map2_(self, first: torch.Tensor, second: torch.Tensor, function: Callable[..., Any]) -> Any:  # type: ignore[override]
        return self._update_on_host(torch.Tensor.map2_, first, second, function)

    @interrupts.held
    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is saved as a plain tensor, which loads anywhere."""
        plain = memory.stand_in(self)
        with internals.unobserved():
            return plain.__reduce_ex__(protocol)

    def __copy__(self) -> torch.Tensor:
        twin = labels.like(self, new_tensor(*self._view).requires_grad_(self.requires_grad))
        vars(twin).update(vars(self))
        return twin

    def __format__(self, spec: str) -> str:
        return format(self.detach().item(), spec) if self.dim() == 0 else object.__format__(self, spec)

    @interrupts.held  # type: ignore[arg-type]
    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        label = labels.label_of(self)
        is_parameter = isinstance(self, torch.nn.Parameter)
        with internals.unobserved():
            plain = self._read()
            if process.runs_script or label is not None:
                name = "tensor" if label is None else label.__name__
            else:
                name, is_parameter = type(self).__name__, False
            text = internals.tensor_text(plain, name, self, tensor_contents)
        if not is_parameter:
            return text
        return f"Parameter containing:\n{text}" if label is None else f"Parameter({text})"

    def __deepcopy__(self, memo: dict[Any, Any]) -> torch.Tensor:
        if not self.is_leaf:
            return torch.Tensor.__deepcopy__(self, memo)  # type: ignore[return-value]
        if id(self) in memo:
            return memo[id(self)]
        storage, layout, offset = self._view
        # Tensors that share a storage still do in the copy.
        if id(storage) not in memo:
            # Bytes, where kernels do not know the dtype or the storage holds part of an element.
            as_is = layout.dtype in dtypes.NAMES and storage.nbytes % layout.dtype.itemsize == 0
            whole = whole_tensor(storage, layout.device, layout.dtype if as_is else torch.uint8)
            memo[id(storage)] = whole.clone()._view.storage  # type: ignore[attr-defined]
            memo.setdefault(id(memo), []).append(storage)
        twin = new_tensor(memo[id(storage)], layout, offset).requires_grad_(self.requires_grad)
        twin = memo[id(self)] = labels.like(self, twin)
        if self.grad is not None and not isinstance(self, torch.nn.Parameter):
            twin.grad = copy.deepcopy(self.grad, memo)
        vars(twin).update(copy.deepcopy({k: v for k, v in vars(self).items() if k != "_view"}, memo))
        return twin


def _conversion(usual: Callable[[torch.Tensor], Any]) -> Callable[[TorchMLIRTensor], Any]:
    """`float(x)` and the like, in a form that `torch.tensor([x, y])` can use."""

    def convert(self: TorchMLIRTensor) -> Any:
        return usual(self._read() if internals.bypasses_subclasses() else self)

    return convert


def _complete(cls: type[TorchMLIRTensor]) -> None:
    DeviceTensor.concrete = cls
    for name in ("__bool__", "__complex__", "__float__", "__index__", "__int__"):
        setattr(cls, name, _conversion(getattr(torch.Tensor, name)))
    for member in vars(cls).values():
        for function in (member, *(getattr(member, part, None) for part in ("__func__", "fget", "fset"))):
            if inspect.isfunction(function):
                internals.hide_from_dynamo(function)
                internals.hide_from_dynamo(inspect.unwrap(function))


_complete(TorchMLIRTensor)
