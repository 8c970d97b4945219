"""Wrapped tensors that stand in for device tensors during one call."""

from typing import Any

import torch

from ..compat import torch as internals
from ..core.storage import Layout, Storage, View
from ..dispatch.host import is_strided_cpu
from ..dispatch.wrapper import DeviceTensor, new_tensor
from ..lowering.call import substitute
from .indices import core, devices, is_ours


def twin_of(tensor: torch.Tensor) -> DeviceTensor:
    """A wrapped tensor over a device tensor's memory, without its history."""
    layout = Layout.like(devices[tensor.device.index], tensor)
    if not layout.nbytes and not tensor.untyped_storage().nbytes():
        return new_tensor(Storage(0, layout.device.allocator(0, torch.uint8)()), layout)
    storage, start = core().place_of(tensor)
    return new_tensor(storage, layout, start // tensor.itemsize + int(tensor.storage_offset()))


def on_device(twin: DeviceTensor, index: int) -> torch.Tensor:
    """A device tensor over a wrapped tensor's memory, which no other device tensor may have."""
    storage, layout, offset = twin._view
    storage.device = devices[index]  # A compiled graph makes its results on the device that `wrap` uses.
    tensor = core().new_device_tensor(storage, layout.shape, layout.strides, offset, layout.dtype, index)
    if layout.lazy is not None:
        internals.set_lazy_flags(tensor, *layout.lazy)
    return tensor


class Twins:
    """Those of one call, whose new results are on the device `index`."""

    def __init__(self, name: str, index: int) -> None:
        self._name, self._index = name, index
        self._twins: dict[int, DeviceTensor] = {}
        self._originals: dict[int, tuple[torch.Tensor, View]] = {}
        # A device tensor for each of our storages that has a PyTorch storage.
        self._holders: dict[Storage, torch.Tensor] = {}

    def enter(self, values: Any) -> Any:
        return substitute(values, self._twin)

    def _twin(self, value: Any) -> Any:
        if not is_ours(value):
            return value
        if id(value) not in self._twins:
            twin = self._twins[id(value)] = twin_of(value)
            view = twin._view
            self._originals[id(twin)] = value, view
            self._holders[view.storage] = value
        return self._twins[id(value)]

    def carry_back(self, written: list[Any]) -> None:
        """Gives device tensors the shapes and the memory that the op has given their twins."""
        for twin in written:
            tensor, before = self._originals.get(id(twin), (None, None))
            if tensor is None or before is None:
                continue
            storage, layout, offset = twin._view
            if (storage, layout.meta, offset) != (before.storage, before.layout.meta, before.offset):
                held = core().place_of(tensor)[0] if tensor.untyped_storage().nbytes() else None
                memory = (tensor if held is storage else self._result(twin)).untyped_storage()
                if memory.nbytes() < storage.nbytes:
                    memory.resize_(storage.nbytes)
                core().show(tensor, memory, layout.shape, layout.strides, offset)

    def leave(self, results: Any) -> Any:
        return substitute(tuple(results) if isinstance(results, tuple) else results, self._original_or_result)

    def _original_or_result(self, value: Any) -> Any:
        if isinstance(value, DeviceTensor):
            return self._originals[id(value)][0] if id(value) in self._originals else self._result(value)
        if isinstance(value, torch.Tensor) and not is_strided_cpu(value):
            raise NotImplementedError(
                f"an iree device holds only dense, strided tensors, and {self._name} makes another kind: "
                "move its operands with .cpu() first"
            )
        return value

    def _result(self, twin: DeviceTensor) -> torch.Tensor:
        storage, layout, offset = twin._view
        tensor = on_device(twin, self._index)
        holder = self._holders.setdefault(storage, tensor)
        if holder is not tensor and holder.untyped_storage().nbytes():
            core().show(tensor, holder.untyped_storage(), layout.shape, layout.strides, offset)
        return tensor
