"""Connectionist temporal classification, by the forward-backward algorithm over labels with blanks between."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .registry import Unsupported, aten, composite


class _Lattice(NamedTuple):
    """`scores` (time, batch, state) are -inf outside each sequence; `skips` are 0 where a state may be reached
    from two states back, and -inf elsewhere; `ends` are 0 at the final states."""

    labels: Tensor
    scores: Tensor
    skips: Tensor
    ends: Tensor
    steps: Tensor


def _log_of(condition: Tensor, like: Tensor) -> Tensor:
    return like.new_zeros(condition.shape).masked_fill_(~condition, -math.inf)


def _lattice(log_probs: Tensor, targets: Tensor, steps: Any, lengths: Any, blank: int) -> _Lattice:
    time, batch, classes = log_probs.shape
    steps, lengths = ([int(n) for n in (v.tolist() if isinstance(v, Tensor) else v)] for v in (steps, lengths))
    if targets.ndim == 1:
        needed = sum(lengths) == len(targets)
    else:
        needed = len(targets) == batch and max(lengths, default=0) <= targets.shape[1]
    regular = len(steps) == len(lengths) == batch > 0 and min(steps + lengths) >= 0 and max(steps) <= time
    dtypes = log_probs.dtype in (torch.float32, torch.float64) and targets.dtype in (torch.int32, torch.int64)
    if not (needed and regular and dtypes and 0 <= blank < classes and log_probs.numel()):
        raise Unsupported("its arguments are irregular")
    state, length = torch.arange(2 * max(lengths) + 1), torch.tensor(lengths)[:, None]
    labels = torch.full((batch, len(state)), blank)
    for row, (source, count) in enumerate(zip(targets.split(lengths) if targets.ndim == 1 else targets, lengths)):
        labels[row, 1 : 2 * count : 2] = source[:count]
    steps = torch.tensor(steps)[:, None]
    inside = (torch.arange(time)[:, None, None] < steps) & (state <= 2 * length)
    scores = log_probs.gather(2, labels.expand(time, -1, -1)).masked_fill(~inside, -math.inf)
    skips = _log_of(labels != _moved(labels, 2, blank), scores)
    return _Lattice(labels, scores, skips, _log_of((state <= 2 * length) & (state >= 2 * length - 1), scores), steps)


def _moved(x: Tensor, by: int, fill: float = -math.inf) -> Tensor:
    """Each state's value goes to the state `by` further on."""
    edge = x.new_full((x.shape[0], abs(by)), fill)
    return torch.cat([edge, x], 1)[:, :-by] if by > 0 else torch.cat([x, edge], 1)[:, -by:]


def _is_batched(log_probs: Tensor, targets: Tensor, *_: Any) -> bool:
    return log_probs.ndim == 3 and targets.ndim in (1, 2)


@composite(aten._ctc_loss.default, aten._ctc_loss.Tensor, data_dependent=True, when=_is_batched)
def ctc_loss(log_probs: Tensor, targets: Tensor, steps: Any, lengths: Any, blank: int, _: bool) -> Any:
    lattice = _lattice(log_probs, targets, steps, lengths, blank)
    alpha = final = _log_of(torch.arange(lattice.labels.shape[1]) == 0, log_probs).expand_as(lattice.ends)
    history = []
    for time, scores in enumerate(lattice.scores):
        alpha = alpha.logaddexp(_moved(alpha, 1)).logaddexp(_moved(alpha, 2) + lattice.skips) + scores
        final = torch.where(lattice.steps > time, alpha, final)
        history.append(alpha)
    return -(final + lattice.ends).logsumexp(1), torch.stack(history, 1)


@composite(aten._ctc_loss_backward.default, aten._ctc_loss_backward.Tensor, data_dependent=True)
def ctc_loss_backward(grad: Tensor, log_probs: Tensor, targets: Tensor, *rest: Any) -> Tensor:
    steps, lengths, loss, alpha, blank, zero_infinity = rest
    lattice, loss = _lattice(log_probs, targets, steps, lengths, blank), loss[:, None]
    beta, history = torch.full_like(lattice.ends, -math.inf), []
    for time in reversed(range(len(log_probs))):
        onwards = beta.logaddexp(_moved(beta, -1)).logaddexp(_moved(beta + lattice.skips, -2))
        history.append(torch.where(lattice.steps == time + 1, lattice.ends, onwards))
        beta = history[-1] + lattice.scores[time]
    passes = (alpha.transpose(0, 1) + torch.stack(history[::-1]) + loss).exp()
    passes = passes.masked_fill(lattice.scores.isneginf(), 0)
    shares = torch.zeros_like(log_probs).scatter_add_(2, lattice.labels.expand_as(passes), passes)
    # As in PyTorch, an impossible target or class has no gradient to speak of.
    shares = shares.masked_fill(loss.isinf() | log_probs.isneginf(), math.nan)
    unused = torch.arange(len(log_probs))[:, None, None] >= lattice.steps
    unused = unused | loss.isposinf() if zero_infinity else unused
    return ((log_probs.exp() - shares) * grad[:, None]).masked_fill(unused, 0)
