"""Runs `nn.LSTM`, `nn.GRU` and `nn.RNN` as a few ops for each layer, rather than a dozen for each step.

Autograd would expand them before a device saw them, so they are caught on their way there. The layers' ops trust their
arguments: a call that may be wrong, or that a tracer or a user's mode is following, is left to PyTorch's definition.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat import torch as internals
from ..compat.torch import Op
from ..core.device import Device
from .wrapper import Mode

aten = torch.ops.aten

# Each length of sequence is a program of its own. Longer ones run in pieces, so that few lengths are ever planned.
_PIECE = 32
_LSTM_MODE = 2
_OPS = {"lstm": aten.lstm.input, "gru": aten.gru.input, "tanh": aten.rnn_tanh.input, "relu": aten.rnn_relu.input}
_GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}

FindDevice = Callable[[Tensor], Device | None]


class _Layer(torch.autograd.Function):
    """The output and the last state of a GRU or an Elman layer."""

    @staticmethod
    def forward(ctx: Any, cell: str, reverse: bool, *operands: Tensor) -> tuple[Tensor, Tensor]:
        output, last, *shares = torch.ops.eager_iree.recurrent_layer.default(cell, reverse, *operands)
        ctx.kind, ctx.count = (cell, reverse), len(operands)
        ctx.save_for_backward(*operands, output, *shares)
        ctx.set_materialize_grads(False)
        return output, last

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (cell, reverse), saved, count = ctx.kind, ctx.saved_tensors, ctx.count
        if all(grad is None for grad in grads):
            return (None,) * (2 + count)
        if torch.is_grad_enabled() or internals.is_transforming():
            return None, None, *_differentiable_gradients(cell, reverse, saved[:count], grads)
        op = torch.ops.eager_iree.recurrent_layer_backward.default
        return None, None, *op(cell, reverse, *grads, *saved[:4], *saved[count:])[:count]


def _differentiable_gradients(
    cell: str, reverse: bool, operands: Sequence[Tensor], grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """By PyTorch's definition. It runs on aliases, since one operand may have been made from another."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(operands[0].device.type, enabled=False):
        x, h, *weights = aliases = [operand.view_as(operand) for operand in operands]
        settings = len(weights) == 4, 1, 0.0, False, False, False
        output, last = internals.definition(_OPS[cell])(x.flip(0) if reverse else x, h[None], weights, *settings)
        results = output.flip(0) if reverse else output, last[0]
    used, given = zip(*(pair for pair in zip(results, grads) if pair[1] is not None))
    wanted = [alias for alias in aliases if alias.requires_grad]
    found = iter(torch.autograd.grad(used, wanted, given, create_graph=create_graph))
    return [next(found) if alias.requires_grad else None for alias in aliases]


def _piece(cell: str, reverse: bool, x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor]) -> Any:
    """The output, and then the last states."""
    if cell != "lstm":
        return _Layer.apply(cell, reverse, x, *states, *weights)
    has_biases = len(weights) == 4
    biases = weights[2:] or [torch.zeros_like(weight) for weight in weights]
    h, c = (state.contiguous() for state in states)
    settings: tuple = reverse, [], _LSTM_MODE, h.shape[-1], 1, has_biases, False, False, True
    return aten.mkldnn_rnn_layer.default(x, *weights[:2], *biases, h, c, *settings)[:3]


def _direction(
    cell: str, reverse: bool, x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor]
) -> tuple[Tensor, Sequence[Tensor]]:
    """The output is a copy, which the user may overwrite before backward."""
    order, outputs = -1 if reverse else 1, []
    for piece in (x.split(_PIECE) if len(x) > _PIECE else (x,))[::order]:
        output, *states = _piece(cell, reverse, piece, states, weights)
        outputs.append(output)
    return torch.cat(outputs[::order]), states


def _is_valid(cell: str, x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor], *settings: Any) -> bool:
    has_biases, layers, dropout, _, bidirectional, batch_first = settings
    if x.ndim != 3 or len(states) != 1 + (cell == "lstm") or states[0].ndim != 3 or not 0 <= dropout <= 1:
        return False
    directions, width = 1 + bidirectional, states[0].shape[2]
    gates, shapes = _GATES[cell] * width, [(layers * directions, x.shape[not batch_first], width)] * len(states)
    if len(weights) != layers * directions * (2 + 2 * has_biases) or not (x.numel() and states[0].numel()):
        return False
    for layer in range(layers):
        own = [(gates, width * directions if layer else x.shape[2]), (gates, width), *[(gates,)] * 2 * has_biases]
        shapes += own * directions  # type: ignore[arg-type]
    return all(t.shape == shape and t.dtype is x.dtype for t, shape in zip((*states, *weights), shapes))


def _device(find_device: FindDevice, weights: Sequence[Tensor], others: Sequence[Tensor]) -> Device | None:
    """The one that has all the weights. Beside wrapped ones, the input and the states may be plain."""
    device = find_device(weights[0]) if weights else None
    if device is None:
        return None
    placed = [t for t in others if not (t.is_cpu and weights[0].is_cpu and internals.is_dense_and_plain(t))]
    return device if all(find_device(t) is device for t in (*weights[1:], *placed)) else None


def _suits(cell: str, x: Tensor, batch_first: bool) -> bool:
    if internals.is_any_autocast_enabled() or internals.is_transforming():
        return False
    if cell != "lstm":
        return x.dtype in (torch.float32, torch.float64) and not _is_watched()
    if x.dtype is not torch.float32 or x.ndim != 3 or not torch.backends.mkldnn.enabled:
        return False
    # On the CPU, PyTorch's definition calls the layer's op itself.
    return not x.is_cpu or (x.shape[batch_first] > _PIECE and not _is_watched())


def _is_watched() -> bool:
    return internals.is_tracing_ops() or not all(isinstance(mode, Mode) for mode in internals.dispatch_modes())


def _layers(cell: str, find_device: FindDevice, x: Tensor, state: Any, weights: list[Tensor], *settings: Any) -> Any:
    has_biases, layers, dropout, train, bidirectional, batch_first = settings
    states = state if cell == "lstm" else [state]
    device = _device(find_device, weights, (x, *states)) if _suits(cell, x, batch_first) else None
    has_op = device is not None and (cell == "lstm" or device.capabilities.lowering == "tuned")
    if not (has_op and _is_valid(cell, x, states, weights, *settings)):
        return internals.expansion(_OPS[cell])(x, state, weights, *settings)
    steps, directions, each = x.transpose(0, 1) if batch_first else x, 1 + bidirectional, 2 + 2 * has_biases
    finals = []
    for layer in range(layers):
        steps, outputs = (torch.dropout(steps, dropout, train) if layer else steps.contiguous()), []
        for number in range(layer * directions, (layer + 1) * directions):
            own = [part[number] for part in states], weights[number * each : (number + 1) * each]
            output, final = _direction(cell, number % directions == 1, steps, *own)
            outputs.append(output)
            finals.append(final)
        steps = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return steps.transpose(0, 1) if batch_first else steps, *(torch.stack(parts) for parts in zip(*finals))


def routes(find_device: FindDevice) -> dict[Op, Callable[..., Any]]:
    """What to run for each op. `find_device` gives the device of a tensor that the layers' ops can take."""
    return {op: functools.partial(_layers, cell, find_device) for cell, op in _OPS.items()}
