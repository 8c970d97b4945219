"""The steps of optimizers made with `fused=True`, and the unscaling of gradients that goes with them.

Each parameter's step is one op of our own, and one launch. PyTorch's ops would have the learning rate in a plan's key.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import dtypes
from ..graph.expr import Expr, where
from .registry import Unsupported, aten, composite, natively, rule

# The methods take tensors or expressions, and None for a state or a number that is not in use. They give the new
# parameter and states. Numbers may be run-time arguments, so no arithmetic is done between two of them.
Method = Callable[..., tuple]


def _adam(param: Any, grad: Any, mean: Any, square: Any, peak: Any, *numbers: Any) -> tuple:
    shrink, first_share, second_keep, second_share, correction, eps, rate = numbers
    mean, square = mean + (grad - mean) * first_share, square * second_keep + grad * second_share * grad
    peak = None if peak is None else peak.maximum(square)
    spread = (square if peak is None else peak).sqrt() / correction + eps
    return (param if shrink is None else param * shrink) - mean * rate / spread, mean, square, peak


def _sgd(param: Any, grad: Any, velocity: Any, momentum: Any, share: Any, lookahead: Any, rate: Any) -> tuple:
    """There is no `momentum` in the first step."""
    if velocity is not None:
        velocity = grad if momentum is None else velocity * momentum + grad * share
        grad = velocity if lookahead is None else grad + velocity * lookahead
    return param - grad * rate, velocity


def _adagrad(param: Any, grad: Any, total: Any, eps: Any, rate: Any) -> tuple:
    total = total + grad * grad
    return param - grad * rate / (total.sqrt() + eps), total


# With how many states and numbers each has.
_METHODS: dict[str, tuple[Method, int, int]] = {"adam": (_adam, 3, 7), "sgd": (_sgd, 1, 4), "adagrad": (_adagrad, 1, 2)}


def _step(name: str, maximize: bool, scale: Any, decay: Any, grad: Any, *operands: Any) -> None:
    """`operands` are the parameter, its states and the numbers. The arithmetic has at least 32 bits."""
    method, states, _ = _METHODS[name]
    targets, wide = operands[: 1 + states], dtypes.widened(grad.dtype)
    slope, param, held = grad.to(wide), targets[0].to(wide), [x if x is None else x.to(wide) for x in targets[1:]]
    if scale is not None:
        slope = slope / scale
    changes = [] if scale is None else [(grad, slope)]
    slope = -slope if maximize else slope
    slope = slope if decay is None else slope + param * decay
    for target, value in (*changes, *zip(targets, method(param, slope, *held, *operands[1 + states :]))):
        if isinstance(target, Tensor):
            target.copy_(value)
        elif target is not None:
            target.assign(value.to(target.dtype))


def _unscale_tensors(grad: Tensor, found_inf: Tensor, inverse_scale: Tensor) -> None:
    found_inf.masked_fill_((grad - grad).isnan().any(), 1)
    grad.mul_(inverse_scale)


def _unscale(grad: Expr, found_inf: Expr, inverse_scale: Expr) -> None:
    wide = grad.widen()
    found_inf.assign(where((wide - wide).sum().realize().reshape().isnan(), 1, found_inf))
    grad.assign((wide * inverse_scale.to(wide.dtype)).to(grad.dtype))


@functools.cache
def define_steps() -> torch.library.Library:
    """Defines the ops that step one parameter or unscale one gradient, once."""
    library = torch.library.Library("eager_iree", "FRAGMENT")
    for name, (_, states, numbers) in _METHODS.items():
        arguments = ["bool maximize, Tensor? scale, Scalar? decay, Tensor(g!) grad, Tensor(p!) param"]
        arguments += [f"Tensor({'abc'[i]}!)? state{i}" for i in range(states)]
        arguments += [f"Scalar? number{i}" for i in range(numbers)]
        library.define(f"{name}_step({', '.join(arguments)}) -> ()")
        op, step = getattr(torch.ops.eager_iree, f"{name}_step").default, functools.partial(_step, name)
        library.impl(op, step, "CPU")
        rule(op, dynamic=True, any_size=True, definition=step)(step)
    library.define("unscale(Tensor(g!) grad, Tensor(f!) found_inf, Tensor inverse_scale) -> ()")
    library.impl(op := torch.ops.eager_iree.unscale.default, _unscale_tensors, "CPU")
    rule(op, any_size=True, definition=_unscale_tensors)(_unscale)
    return library


def _step_all(
    name: str,
    lists: Sequence[Sequence[Tensor]],
    numbers: Iterable[tuple],
    decay: float,
    maximize: bool,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> None:
    """`lists` are of parameters, gradients and states, of which those not in use are empty. Each parameter has its
    own `numbers`. They are read before the first launch, since on a device that waits for the work before it."""
    params, grads, *states = lists
    if any(len(group) != len(params) for group in (grads, *filter(None, states))):
        raise Unsupported("its lists differ in length")
    if found_inf is not None and float(found_inf) == 1:
        return
    op, scale = getattr(torch.ops.eager_iree, f"{name}_step").default, grad_scale
    scale = None if scale is None else scale.reshape(())
    unused: Sequence[Any] = [None] * len(params)
    rows = list(zip(grads, params, *(group or unused for group in states)))
    with natively(*params):
        if not all(_are_alike(*row) for row in rows):
            raise Unsupported("a parameter is not of floats, or its gradient or state is unlike it")
        for row, own in list(zip(rows, numbers)):
            op(maximize, scale, decay or None, *row, *own)


def _are_alike(first: Tensor, *others: Tensor | None) -> bool:
    shape, dtype = first.shape, first.dtype
    return dtype.is_floating_point and all(x is None or (x.dtype is dtype and x.shape == shape) for x in others)


def _counts(params: Sequence[Tensor], steps: Sequence[Tensor], *states: Sequence[Tensor]) -> Iterable[float]:
    if any(len(group) != len(params) for group in (steps, *states)):
        raise Unsupported("its lists differ in length")
    return map(float, steps)


def adam(
    decoupled: bool,
    *lists: Sequence[Tensor],
    lr: Any,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    **options: Any,
) -> None:
    lr, shrinks = float(lr), decoupled and weight_decay
    fixed = 1 - lr * weight_decay if shrinks else None, 1 - beta1, beta2, 1 - beta2

    def numbers(step: float) -> tuple:
        if not (beta1**step < 1 and beta2**step < 1):
            raise Unsupported("a step's count or a beta is out of range")
        return *fixed, math.sqrt(1 - beta2**step), eps, lr / (1 - beta1**step)

    used = lists[: 4 + amsgrad]
    each = map(functools.cache(numbers), _counts(lists[0], lists[5], *used))
    _step_all("adam", (*used, ())[:5], each, 0 if shrinks else weight_decay, **options)


composite(aten._fused_adam_, data_dependent=True)(functools.partial(adam, False))
composite(aten._fused_adamw_, data_dependent=True)(functools.partial(adam, True))


@composite(aten._fused_sgd_, data_dependent=True)
def sgd(
    *lists: Sequence[Tensor],
    weight_decay: float,
    momentum: float,
    lr: Any,
    dampening: float,
    nesterov: bool,
    is_first_step: bool,
    **options: Any,
) -> None:
    if len(lists[2]) != (len(lists[0]) if momentum else 0):
        raise Unsupported("its lists differ in length")
    numbers = None if is_first_step else momentum, 1 - dampening, momentum if nesterov else None, float(lr)
    _step_all("sgd", lists, [numbers] * len(lists[0]), weight_decay, **options)


@composite(aten._fused_adagrad_, data_dependent=True)
def adagrad(
    *lists: Sequence[Tensor], lr: Any, lr_decay: float, weight_decay: float, eps: float, **options: Any
) -> None:
    lr = float(lr)
    each = ((eps, lr / (1 + (step - 1) * lr_decay)) for step in _counts(lists[0], lists[3], lists[2]))
    _step_all("adagrad", lists[:3], each, weight_decay, **options)


@composite(aten._amp_foreach_non_finite_check_and_unscale_, data_dependent=True)
def unscale(grads: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    if any(x.numel() != 1 or x.dtype is not torch.float32 for x in (found_inf, inverse_scale)):
        raise Unsupported("its flag and its scale are not single float32 numbers")
    if not all(grad.is_floating_point() for grad in grads):
        raise Unsupported("a gradient is not of floats")
    with natively(*grads, found_inf):
        flag, factor = found_inf.view(()), inverse_scale.view(())
        for grad in filter(Tensor.numel, grads):
            torch.ops.eager_iree.unscale.default(grad, flag, factor)


@composite(aten._amp_update_scale_.default, data_dependent=True)
def update_scale(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    """`streak` counts the steps since the scale last changed or a gradient overflowed."""
    kinds = [(x.numel(), x.dtype) for x in (scale, streak, found_inf)]
    if kinds != [(1, torch.float32), (1, torch.int32), (1, torch.float32)]:
        raise Unsupported("its operands are not single numbers of the dtypes that it takes")
    overflowed, longer, before = found_inf.reshape(()) != 0, streak.reshape(()) + 1, scale.reshape(())
    is_due, grown = longer == interval, before * growth
    scale.copy_(torch.where(overflowed, before * backoff, torch.where(is_due & (grown < math.inf), grown, before)))
    streak.copy_(longer.masked_fill(overflowed | is_due, 0))
    return scale
