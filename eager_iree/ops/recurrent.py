"""The fused LSTM layer that PyTorch uses on the CPU. Other recurrent layers arrive as simpler ops."""

from typing import Any

import torch
from torch import Tensor

from .registry import aten, composite

_LSTM = 2


def _is_lstm(mode: int, batch_sizes: list[int]) -> bool:
    return mode == _LSTM and not batch_sizes


def _projected(x: Tensor, weight: Tensor, biases: tuple[Tensor, Tensor] | None) -> Tensor:
    """The input's share of the gates, for all steps at once."""
    return torch.nn.functional.linear(x, weight, None if biases is None else biases[0] + biases[1])


def _activated(gates: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    admit, keep, _, show = gates.sigmoid().chunk(4, -1)
    return admit, keep, gates.chunk(4, -1)[2].tanh(), show


def _in_order(length: int, reverse: bool) -> range:
    return range(length)[:: -1 if reverse else 1]


# The workspace that oneDNN returns has a size of its own choosing. Ours is empty: backward recomputes.
@composite(
    aten.mkldnn_rnn_layer.default, data_dependent=True, one_program=True, when=lambda *args: _is_lstm(args[9], args[8])
)
def lstm(x: Tensor, *args: Any) -> Any:
    dtype, reverse, has_biases = x.dtype, args[6], args[11]
    x, input_weight, hidden_weight, first_bias, second_bias, h, c = (t.float() for t in (x, *args[:6]))
    shares = _projected(x, input_weight, (first_bias, second_bias) if has_biases else None)
    state_shape, hidden_weight = h.shape, hidden_weight.t()
    h, c = h.reshape(x.shape[1], args[9]), c.reshape(x.shape[1], args[9])
    output = x.new_empty((x.shape[0], *h.shape), dtype=dtype)
    for step in _in_order(x.shape[0], reverse):
        admit, keep, candidate, show = _activated(torch.addmm(shares[step], h.float(), hidden_weight))
        c = torch.addcmul(keep * c, admit, candidate)
        h = torch.mul(show, c.tanh(), out=output[step])
    workspace = x.new_empty(0, dtype=torch.uint8)
    return output, h.clone().reshape(state_shape), c.to(dtype).reshape(state_shape), workspace


@composite(
    aten.mkldnn_rnn_layer_backward.default,
    data_dependent=True,
    one_program=True,
    when=lambda *args: _is_lstm(args[14], args[20]),
)
def lstm_backward(*args: Any) -> Any:
    x, input_weight, hidden_weight, first_bias, second_bias, h, c, output = (t.float() for t in args[:8])
    reverse, has_biases, state_shape = args[13], args[17], output.shape[1:]
    grad, h_grad, c_grad = (
        torch.zeros_like(v) if g is None else g.float() for g, v in zip(args[10:13], (output, h, c))
    )
    h_grad, c_grad, first = h_grad.reshape(state_shape), c_grad.reshape(state_shape), h.reshape(1, *state_shape)

    previous = torch.cat([output[1:], first] if reverse else [first, output[:-1]])
    shares = _projected(x, input_weight, (first_bias, second_bias) if has_biases else None)
    admit, keep, candidate, show = _activated(shares + previous @ hidden_weight.t())
    order, added = _in_order(x.shape[0], reverse), admit * candidate
    cells = x.new_empty((x.shape[0] + 1, *state_shape))
    before, after = (cells[1:], cells[:-1]) if reverse else (cells[:-1], cells[1:])
    before[order[0]].copy_(c.reshape(state_shape))
    for step in order:
        torch.addcmul(added[step], keep[step], before[step], out=after[step])

    # How each gate's input moves the cell, or for the last the output: only products remain in the loop.
    squashed = after.tanh()
    slopes = [aten.sigmoid_backward(candidate, admit), aten.sigmoid_backward(before, keep)]
    slopes += [aten.tanh_backward(admit, candidate), aten.sigmoid_backward(squashed, show)]
    gate_grads, through = torch.stack(slopes, 2), aten.tanh_backward(show, squashed)
    for step in reversed(order):
        h_grad = h_grad + grad[step]
        c_grad = torch.addcmul(c_grad, h_grad, through[step])
        gate_grads[step, :, :3].mul_(c_grad.unsqueeze(1))
        gate_grads[step, :, 3].mul_(h_grad)
        h_grad, c_grad = gate_grads[step].flatten(1) @ hidden_weight, c_grad * keep[step]

    flat = gate_grads.flatten(2).flatten(0, 1)
    weight_grads = [flat.t() @ source.flatten(0, 1) for source in (x, previous)]
    bias_grad = flat.sum(0)
    x_grad = (flat @ input_weight).reshape(x.shape)
    return x_grad, *weight_grads, bias_grad, bias_grad.clone(), h_grad.reshape(h.shape), c_grad.reshape(c.shape)
