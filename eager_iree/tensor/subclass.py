"""The tensor that users hold."""

from __future__ import annotations

import copy
from typing import Any

import torch

from .. import torch_internals as internals
from ..backends.base import TorchMLIREagerBackend
from ..backends.iree import resolve_backend
from ..counters import counters
from ..dispatch import transfer
from ..dispatch.dispatcher import dispatch, to_host
from ..dispatch.operators import add_shortcuts
from ..dispatch.queue import queue
from ..dispatch.wrapper import DeviceTensor, Layout, new_tensor, rebind
from ..ops.context import Meta
from .moves import move_tensor


class TorchMLIRTensor(DeviceTensor):
    """A tensor whose values live on an IREE device, and whose ops run there.

    `TorchMLIRTensor(x)` is `wrap(x)` for a tensor; it also takes a `DeviceArray`, which it copies. It
    reports the device ``cpu``, so that it mixes with plain tensors and code needs no change.
    """

    __torch_function__ = internals.no_torch_function  # type: ignore[assignment]

    def __new__(
        cls, elem: Any, device: Any = None, *, backend: Any = None, requires_grad: bool | None = None
    ) -> TorchMLIRTensor:
        device = device if backend is None else backend
        if not isinstance(elem, torch.Tensor):
            if not hasattr(elem, "to_host") and not isinstance(device, TorchMLIREagerBackend):
                raise TypeError(f"TorchMLIRTensor takes a tensor or a DeviceArray, not {type(elem).__name__}")
            device = resolve_backend(device)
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
        return self._state[1].backend

    @property
    def elem(self) -> Any:
        """The tensor's value as a device array of its shape: a `DeviceArray`, on an IREE backend."""
        with torch.no_grad():
            dense = self.detach().resolve_conj().resolve_neg()
            if not dense.is_contiguous() or dense.storage_offset():
                dense = dense.clone(memory_format=torch.contiguous_format)
        queue.finish()
        array = self.backend._view(transfer.data_of(dense._state[0]), tuple(self.shape), self.dtype, 0)  # type: ignore[attr-defined]
        return self.backend.transfer_from_torch_to_device(to_host(self)) if array is None else array

    @property  # type: ignore[override]
    def data(self) -> torch.Tensor:
        return internals.get_data(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(value).__name__}")
        if not isinstance(value, DeviceTensor):
            value = move_tensor(value.detach(), self.backend)
        rebind(self, *value._state)  # type: ignore[attr-defined]

    def _read(self) -> torch.Tensor:
        counters.host_reads += 1
        return to_host(self)

    def tolist(self) -> Any:
        return self._read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """A copy: unlike a plain tensor's, the array does not share the tensor's memory."""
        return self._read().requires_grad_(self.requires_grad).numpy(force=force)

    def __dlpack__(self, **kwargs: Any) -> Any:  # type: ignore[override]
        if kwargs.get("copy") is False:
            raise BufferError("a tensor on an IREE device can only be exported as a copy")
        return self._read().requires_grad_(self.requires_grad).__dlpack__(**kwargs)

    def __format__(self, spec: str) -> str:
        return format(self.detach().item(), spec) if self.dim() == 0 else object.__format__(self, spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        with internals.unobserved():
            text = repr(self._read())
        name = type(self).__name__
        text = text.removeprefix("tensor").replace("\n       ", "\n" + " " * (len(name) + 1))[:-1]
        if self.grad_fn is not None:
            text += f", grad_fn=<{type(self.grad_fn).__name__}>"
        elif self.requires_grad:
            text += ", requires_grad=True"
        return f"{name}{text})"

    def __deepcopy__(self, memo: dict[Any, Any]) -> torch.Tensor:
        if not self.is_leaf:
            return torch.Tensor.__deepcopy__(self, memo)  # type: ignore[return-value]
        storage, layout, offset = self._state
        # Tensors that share a storage still do in the copy.
        if id(storage) not in memo:
            count = storage.nbytes // layout.dtype.itemsize
            whole = new_tensor(storage, Layout.of(layout.backend, Meta((count,), (1,), layout.dtype)))
            memo[id(storage)] = whole.clone()._state[0]  # type: ignore[attr-defined]
            memo.setdefault(id(memo), []).append(storage)
        twin = memo[id(self)] = new_tensor(memo[id(storage)], layout, offset).requires_grad_(self.requires_grad)
        if self.grad is not None and not isinstance(self, torch.nn.Parameter):
            twin.grad = copy.deepcopy(self.grad, memo)
        vars(twin).update(copy.deepcopy({k: v for k, v in vars(self).items() if k != "_state"}, memo))
        return twin


DeviceTensor.concrete = TorchMLIRTensor
add_shortcuts(TorchMLIRTensor)
