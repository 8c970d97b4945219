"""Runs rules that are written in terms of other ops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..compat import torch as internals
from ..compat.torch import Op
from ..core.device import Device
from ..core.storage import Layout, Meta, Storage
from ..lowering.call import Call, flatten, substitute
from ..lowering.metadata import Description, may_overlap
from ..ops.registry import Unsupported, bind
from .scan import Invocation
from .wrapper import DeviceTensor

Dispatch = Callable[[Op, Sequence[Any], dict[str, Any], Device], Any]


class OnDevice(internals.DispatchMode):
    """Sends every op to the dispatcher, so that factories and ops on plain tensors run on `device`."""

    def __init__(self, dispatch: Dispatch, device: Device) -> None:
        super().__init__()
        self._dispatch, self._device = dispatch, device

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._dispatch(op, args, kwargs or {}, self._device)


class CompositePlan:
    """The call runs other ops. Without a `description`, the results are taken as the rule gives them."""

    def __init__(self, call: Call, description: Description | None, dispatch: Dispatch) -> None:
        self.call, self._description, self._dispatch = call, description, dispatch

    def run(self, invocation: Invocation) -> Any:
        signature, rule, args, kwargs = self.call.signature, self.call.rule, invocation.args, invocation.kwargs
        assert rule is not None
        if self._description is None and signature.outs and may_overlap(self.call):
            raise Unsupported("its out= tensor overlaps an operand, or itself")
        positional, named = bind(signature.op, signature.form, args, kwargs)
        with OnDevice(self._dispatch, self.call.device):
            results = rule.function(*positional, **named)
            if signature.form is signature.op and (signature.targets or not signature.returns):
                return results
            if signature.targets:
                return self._copy_to_targets(flatten(results), args, kwargs)
            if self._description is None:
                return results
            values = iter(flatten(tuple(results) if isinstance(results, tuple) else results))
            taken = {x._view.storage for x in flatten((args, kwargs)) if isinstance(x, DeviceTensor)}
            return substitute(self._description.results, lambda meta: self._conform(next(values), meta, taken))

    def _copy_to_targets(self, values: list[Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        signature = self.call.signature
        values = list(values[0]) if isinstance(values[0], tuple) else values
        targets = signature.arguments(signature.targets, args, kwargs)
        for target, value in zip(targets, values, strict=True):
            if self._description is None:
                if target.dtype != value.dtype:
                    raise Unsupported("its out= tensor has another dtype")
                target.resize_(value.shape)
            if value is not None and target.numel():
                target.copy_(value.reshape(target.shape) if value.numel() == target.numel() else value)
        return None if not signature.returns else targets[0] if signature.returns == 1 else tuple(targets)

    def _conform(self, value: Any, meta: Any, taken: set[Storage]) -> Any:
        """A result with the strides and dtype that PyTorch gives it, in a storage of its own."""
        if not isinstance(meta, Meta):
            return None if meta is None else value
        layout = Layout.of(self.call.device, meta)
        if isinstance(value, DeviceTensor):
            storage, found, offset = value._view
            if (found.device, found.meta, found.lazy, offset) == (
                layout.device,
                meta,
                None,
                0,
            ) and storage not in taken:
                taken.add(storage)
                return value
        result = torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device="cpu")
        if value is not None and result.numel():
            torch.ops.aten.copy_(result, value.reshape(meta.shape) if value.numel() == result.numel() else value)
        return result
