"""Recurrent layers. On an accelerator, PyTorch expects the device to have a fused kernel for each step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..compat import torch as internals
from ..compat.torch import Op
from ..core.device import Device
from ..dispatch import recurrent
from ..ops.registry import composite
from .indices import devices, is_ours

aten = torch.ops.aten


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    inputs: Tensor, hidden: Tensor, c: Tensor, input_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The new hidden state and cell, and the gates for backward."""
    admit, keep, candidate, show = (_biased(inputs, input_bias) + _biased(hidden, hidden_bias)).chunk(4, 1)
    admit, keep, candidate, show = admit.sigmoid(), keep.sigmoid(), candidate.tanh(), show.sigmoid()
    c = keep * c + admit * candidate
    return show * c.tanh(), c, torch.cat([admit, keep, candidate, show], 1)


def _lstm_cell_backward(
    h_grad: Tensor | None, c_grad: Tensor | None, before: Tensor, after: Tensor, gates: Tensor, has_bias: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    admit, keep, candidate, show = gates.chunk(4, 1)
    h_grad, squashed = torch.zeros_like(after) if h_grad is None else h_grad, after.tanh()
    c_grad = _biased(aten.tanh_backward(h_grad * show, squashed), c_grad)
    parts = [aten.sigmoid_backward(c_grad * candidate, admit), aten.sigmoid_backward(c_grad * before, keep)]
    parts += [aten.tanh_backward(c_grad * admit, candidate), aten.sigmoid_backward(h_grad * squashed, show)]
    gate_grads = torch.cat(parts, 1)
    return gate_grads, c_grad * keep, gate_grads.sum(0) if has_bias else None


def _gru_cell(
    inputs: Tensor, hidden: Tensor, h: Tensor, input_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The new hidden state, and all that backward needs."""
    given, remembered = _biased(inputs, input_bias).chunk(3, 1), _biased(hidden, hidden_bias).chunk(3, 1)
    reset, update = (given[0] + remembered[0]).sigmoid(), (given[1] + remembered[1]).sigmoid()
    candidate = (given[2] + reset * remembered[2]).tanh()
    return (h - candidate) * update + candidate, torch.cat([reset, update, candidate, h, remembered[2]], 1)


def _gru_cell_backward(grad: Tensor, saved: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    reset, update, candidate, h, remembered = saved.chunk(5, 1)
    candidate_grad = aten.tanh_backward(grad - grad * update, candidate)
    shared = [
        aten.sigmoid_backward(candidate_grad * remembered, reset),
        aten.sigmoid_backward(grad * (h - candidate), update),
    ]
    gate_grads = torch.cat([*shared, candidate_grad], 1), torch.cat([*shared, candidate_grad * reset], 1)
    return *gate_grads, grad * update, *(x.sum(0) if has_bias else None for x in gate_grads)


_CELLS: dict[Op, Callable[..., Any]] = {
    aten._thnn_fused_lstm_cell.default: _lstm_cell,
    aten._thnn_fused_lstm_cell_backward_impl.default: _lstm_cell_backward,
    aten._thnn_fused_gru_cell.default: _gru_cell,
    aten._thnn_fused_gru_cell_backward.default: _gru_cell_backward,
}


def _device_of(x: Tensor) -> Device | None:
    return devices[x.device.index] if is_ours(x) and internals.is_dense_and_plain(x) else None


def register(library: torch.library.Library) -> None:
    for op, function in _CELLS.items():
        composite(op, data_dependent=True, one_program=True)(function)
        library.impl(op, function, "CPU")  # For the fallback and for lockstep.
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        for op, function in recurrent.routes(_device_of).items():
            library.impl(op, function, key)
