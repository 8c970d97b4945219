"""The steps of optimizers made with `fused=True`, and the unscaling of gradients that goes with them."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import dtypes
from .registry import Unsupported, aten, composite


def _steps(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    *states: Sequence[Tensor],
    maximize: bool,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> Iterator[list[Any]]:
    """Each parameter, its gradient and its states (None from an empty list), in at least 32 bits.

    What the caller then changes in place is stored back.
    """
    if any(len(group) != len(params) for group in (grads, *filter(None, states))):
        raise Unsupported("its lists differ in length")
    if found_inf is not None and float(found_inf) == 1:
        return
    for number, (param, grad) in enumerate(zip(params, grads)):
        dtype = dtypes.widened(param.dtype)
        slope = grad.to(dtype)
        if grad_scale is not None:
            slope = slope / grad_scale.reshape(())
            grad.copy_(slope)
        stored = [param, *(group[number] if group else None for group in states)]
        wide = [x if x is None else x.to(dtype) for x in stored]
        yield [wide[0], -slope if maximize else slope, *wide[1:]]
        for target, value in zip(stored, wide):
            if target is not None and value is not None and target.dtype != dtype:
                target.copy_(value)


def _adam(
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
    lr = float(lr)
    for number, (param, grad, mean, square, peak) in enumerate(_steps(*lists[:5], **options)):
        step = float(lists[5][number])
        if weight_decay and decoupled:
            param.mul_(1 - lr * weight_decay)
        elif weight_decay:
            grad = grad.add(param, alpha=weight_decay)
        mean.lerp_(grad, 1 - beta1)
        square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        if amsgrad:
            square = peak.clamp_min_(square)
        spread = square.sqrt().div_(math.sqrt(1 - beta2**step)).add_(eps)
        param.addcdiv_(mean, spread, value=-lr / (1 - beta1**step))


composite(aten._fused_adam_, data_dependent=True)(functools.partial(_adam, False))
composite(aten._fused_adamw_, data_dependent=True)(functools.partial(_adam, True))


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
    for param, grad, velocity in _steps(*lists, **options):
        if weight_decay:
            grad = grad.add(param, alpha=weight_decay)
        if momentum:
            if is_first_step:
                velocity.copy_(grad)
            else:
                velocity.mul_(momentum).add_(grad, alpha=1 - dampening)
            grad = grad.add(velocity, alpha=momentum) if nesterov else velocity
        param.add_(grad, alpha=-float(lr))


@composite(aten._fused_adagrad_, data_dependent=True)
def adagrad(
    *lists: Sequence[Tensor], lr: Any, lr_decay: float, weight_decay: float, eps: float, **options: Any
) -> None:
    for number, (param, grad, total) in enumerate(_steps(*lists[:3], **options)):
        if weight_decay:
            grad = grad.add(param, alpha=weight_decay)
        total.addcmul_(grad, grad)
        rate = float(lr) / (1 + (float(lists[3][number]) - 1) * lr_decay)
        param.addcdiv_(grad, total.sqrt().add_(eps), value=-rate)


@composite(aten._amp_foreach_non_finite_check_and_unscale_, data_dependent=True)
def unscale(grads: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    if any(x.numel() != 1 or x.dtype is not torch.float32 for x in (found_inf, inverse_scale)):
        raise Unsupported("its flag and its scale are not single float32 numbers")
    for grad in grads:
        found_inf.masked_fill_((grad - grad).isnan().any(), 1)
        grad.mul_(inverse_scale.reshape(()))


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
