"""One direction of one recurrent layer, as one program: a product and at most one other launch for each step.

The LSTM's op is the one that PyTorch uses on the CPU. It has none for the other cells, so theirs are defined here.
"""

import functools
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
    h_grad, c_grad = h_grad.reshape(state_shape), c_grad.reshape(state_shape)

    previous = _shifted(output, h.reshape(state_shape), reverse)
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


def _shifted(output: Tensor, h: Tensor, reverse: bool) -> Tensor:
    """The state that each step started from."""
    return torch.cat([output[1:], h.unsqueeze(0)] if reverse else [h.unsqueeze(0), output[:-1]])


def _gru_gates(given: tuple[Tensor, ...], remembered: tuple[Tensor, ...]) -> tuple[Tensor, Tensor, Tensor]:
    reset, update = (given[0] + remembered[0]).sigmoid(), (given[1] + remembered[1]).sigmoid()
    return reset, update, torch.addcmul(given[2], reset, remembered[2]).tanh()


def _gru_step(given: Tensor, remembered: Tensor, h: Tensor) -> Tensor:
    _, update, candidate = _gru_gates(given.chunk(3, -1), remembered.chunk(3, -1))
    return torch.addcmul(candidate, h - candidate, update)


def _layer(cell: str, reverse: bool, x: Tensor, h: Tensor, *weights: Any) -> list[Tensor]:
    """The output and the last state; and for a GRU's backward, the input's and the state's shares of the gates."""
    input_weight, hidden_weight, *biases = weights
    input_bias, hidden_bias = biases or (None, None)
    output, hidden_weight = x.new_empty((x.shape[0], *h.shape)), hidden_weight.t()
    if cell != "gru":
        given = _projected(x, input_weight, None if input_bias is None else (biases[0], biases[1]))
        for step in _in_order(x.shape[0], reverse):
            h = getattr(torch, cell)(torch.addmm(given[step], h, hidden_weight))
            output[step].copy_(h)
        return [output, h]
    given = torch.nn.functional.linear(x, input_weight, input_bias)
    remembered = torch.empty_like(given)
    product = torch.mm if hidden_bias is None else functools.partial(torch.addmm, hidden_bias)
    for step in _in_order(x.shape[0], reverse):
        h = _gru_step(given[step], product(h, hidden_weight, out=remembered[step]), h)
        output[step].copy_(h)
    return [output, h, given, remembered]


def _elman_backward(cell: str, order: range, grad: Tensor, h_grad: Tensor, weight: Tensor, output: Tensor) -> Any:
    """The gradients of the input's and the state's shares of the gates, and of the first state."""
    slope = aten.tanh_backward if cell == "tanh" else functools.partial(aten.threshold_backward, threshold=0)
    gate_grads = torch.empty_like(output)
    for step in reversed(order):
        h_grad = slope(h_grad + grad[step], output[step])
        gate_grads[step].copy_(h_grad)
        h_grad = h_grad @ weight
    return gate_grads, gate_grads, h_grad


def _gru_slopes(previous: Tensor, given: Tensor, remembered: Tensor) -> tuple[Tensor, Tensor]:
    """How the new state moves with the state's three shares and the input's last, and with the old state directly."""
    shares = remembered.chunk(3, -1)
    reset, update, candidate = _gru_gates(given.chunk(3, -1), shares)
    through = aten.tanh_backward(1 - update, candidate)
    slopes = [aten.sigmoid_backward(through * shares[2], reset), aten.sigmoid_backward(previous - candidate, update)]
    return torch.stack([*slopes, through * reset, through], 2), update


def _gru_backward(order: range, grad: Tensor, h_grad: Tensor, weight: Tensor, *saved: Tensor) -> Any:
    """As `_elman_backward`."""
    gate_grads, update = _gru_slopes(*saved)
    remembered_grad = gate_grads[:, :, :3].flatten(2)
    for step in reversed(order):
        h_grad = h_grad + grad[step]
        gate_grads[step].mul_(h_grad.unsqueeze(1))
        h_grad = torch.addcmul(remembered_grad[step] @ weight, h_grad, update[step])
    return torch.cat([gate_grads[:, :, :2], gate_grads[:, :, 3:]], 2).flatten(2), remembered_grad, h_grad


def _layer_backward(cell: str, reverse: bool, grad: Tensor | None, h_grad: Tensor | None, *saved: Any) -> Any:
    """The gradients of the input, the state, the two weights and the two biases."""
    x, h, input_weight, hidden_weight, output, *shares = saved
    grad, h_grad = (torch.zeros_like(like) if g is None else g for g, like in ((grad, output), (h_grad, h)))
    order, previous = _in_order(x.shape[0], reverse), _shifted(output, h, reverse)
    if cell == "gru":
        *gate_grads, h_grad = _gru_backward(order, grad, h_grad, hidden_weight, previous, *shares)
    else:
        *gate_grads, h_grad = _elman_backward(cell, order, grad, h_grad, hidden_weight, output)
    flat = [part.flatten(0, 1) for part in gate_grads]
    weight_grads = [part.t() @ source.flatten(0, 1) for part, source in zip(flat, (x, previous))]
    return (flat[0] @ input_weight).view(x.shape), h_grad, *weight_grads, *(part.sum(0) for part in flat)


@functools.cache
def define_layers() -> torch.library.Library:
    """Defines the ops of the cells ``gru``, ``tanh`` and ``relu``, once. They trust their arguments."""
    library = torch.library.Library("eager_iree", "FRAGMENT")
    operands = "Tensor x, Tensor h, Tensor input_weight, Tensor hidden_weight"
    biases = "Tensor? input_bias=None, Tensor? hidden_bias=None"
    saved = "Tensor output, Tensor? given=None, Tensor? remembered=None"
    library.define(f"recurrent_layer(str cell, bool reverse, {operands}, {biases}) -> Tensor[]")
    library.define(
        f"recurrent_layer_backward(str cell, bool reverse, Tensor? grad, Tensor? h_grad, {operands}, {saved})"
        f" -> ({', '.join(['Tensor'] * 6)})"
    )
    for name, function in (("recurrent_layer", _layer), ("recurrent_layer_backward", _layer_backward)):
        library.impl(name, function, "CPU")  # For the fallback and for lockstep.
        composite(getattr(torch.ops.eager_iree, name).default, data_dependent=True, one_program=True)(function)
    return library
