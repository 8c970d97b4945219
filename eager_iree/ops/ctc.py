"""Connectionist temporal classification, by the forward-backward algorithm over labels with blanks between."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graph.expr import Expr, arange, concatenate, full, where
from ..graph.routines import dense_rows, run_routine
from .context import has_routines
from .indexing import take_along
from .registry import Unsupported, aten, composite, rule

# The routine keeps two states before the first, and the rest keeps threads off each other's cache lines.
_GAP = 18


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
    if longest := max(lengths):
        if targets.ndim == 1:
            starts = torch.tensor([0, *itertools.accumulate(lengths[:-1])])[:, None]
            targets = targets.take((starts + state[:longest]).clamp_max(len(targets) - 1))
        labels[:, 1::2] = torch.where(state[:longest] < length, targets[:, :longest], blank)
    steps = torch.tensor(steps)[:, None]
    inside = (torch.arange(time)[:, None, None] < steps) & (state <= 2 * length)
    scores = log_probs.gather(2, labels.expand(time, -1, -1)).masked_fill(~inside, -math.inf)
    skips = _log_of(labels != _moved(labels, 2, blank), scores)
    return _Lattice(labels, scores, skips, _log_of((state <= 2 * length) & (state >= 2 * length - 1), scores), steps)


def _moved(x: Tensor, by: int, fill: float = -math.inf) -> Tensor:
    """Each state's value goes to the state `by` further on."""
    edge = x.new_full((x.shape[0], abs(by)), fill)
    return torch.cat([edge, x], 1)[:, :-by] if by > 0 else torch.cat([x, edge], 1)[:, -by:]


def _paths_on_cpu(scores: Tensor, skips: Tensor, first: Tensor, begin: Tensor) -> Tensor:
    found, last = torch.empty(scores.shape, dtype=scores.dtype), torch.full_like(first, -math.inf)
    for time, own in enumerate(scores):
        onwards = last.logaddexp(_moved(last, 1)).logaddexp(_moved(last, 2) + skips)
        found[time] = torch.where(begin == time, first, onwards)
        last = found[time] + own
    return found


def _paths(scores: Expr, skips: Expr, first: Expr, begin: Expr) -> Expr:
    """The log-probability of reaching each (time, batch, state), before its own score: `first` at time `begin`."""
    time, batch, states = scores.shape
    found = Expr.blank(scores.shape, scores.dtype)
    if has_routines():
        inputs = [dense_rows(scores).transpose(0, 1), dense_rows(skips), dense_rows(first), begin]
        space = Expr.blank((batch, 2, states + _GAP), scores.dtype)
        run_routine("paths", (batch, time, states), inputs, [found.transpose(0, 1), space])
        return found
    state, last, history = arange(states), full(first.shape, -math.inf, first.dtype).copy(), []
    for now in range(time):
        near, far = (where(state < by, -math.inf, take_along(last, 1, (state - by).maximum(0))) for by in (1, 2))
        peak = last.maximum(near).maximum(far + skips)
        peak = where(peak.eq(-math.inf), 0, peak)
        onwards = ((last - peak).exp() + (near - peak).exp() + (far + skips - peak).exp()).log() + peak
        history.append(where(begin.eq(now), first, onwards).copy())
        last = (history[-1] + scores.select(0, now)).copy()
    return concatenate([row.unsqueeze(0) for row in history], 0)


@functools.cache
def define_paths() -> torch.library.Library:
    library = torch.library.Library("eager_iree", "FRAGMENT")
    library.define("ctc_paths(Tensor scores, Tensor skips, Tensor first, Tensor begin) -> Tensor")
    library.impl("ctc_paths", _paths_on_cpu, "CPU")
    rule(torch.ops.eager_iree.ctc_paths.default, any_size=True)(_paths)
    return library


def _is_batched(log_probs: Tensor, targets: Tensor, *_: Any) -> bool:
    return log_probs.ndim == 3 and targets.ndim in (1, 2)


@composite(aten._ctc_loss.default, aten._ctc_loss.Tensor, data_dependent=True, when=_is_batched)
def ctc_loss(log_probs: Tensor, targets: Tensor, steps: Any, lengths: Any, blank: int, _: bool) -> Any:
    lattice = _lattice(log_probs, targets, steps, lengths, blank)
    state, steps = torch.arange(lattice.labels.shape[1]).expand_as(lattice.ends), lattice.steps
    first, begin = _log_of(state < 2, log_probs), torch.zeros_like(steps)
    alpha = torch.ops.eager_iree.ctc_paths(lattice.scores, lattice.skips, first, begin) + lattice.scores
    final = alpha.gather(0, (steps - 1).clamp_min(0).expand_as(alpha[:1]))[0]
    final = torch.where(steps > 0, final, _log_of(state == 0, log_probs))
    return -(final + lattice.ends).logsumexp(1), alpha.transpose(0, 1).clone(memory_format=torch.contiguous_format)


@composite(aten._ctc_loss_backward.default, aten._ctc_loss_backward.Tensor, data_dependent=True)
def ctc_loss_backward(grad: Tensor, log_probs: Tensor, targets: Tensor, *rest: Any) -> Tensor:
    steps, lengths, loss, alpha, blank, zero_infinity = rest
    lattice, loss = _lattice(log_probs, targets, steps, lengths, blank), loss[:, None]
    # The same paths, with time and states in reverse.
    backwards = lattice.scores.flip(0, 2), _moved(lattice.skips, -2).flip(1), lattice.ends.flip(1)
    beta = torch.ops.eager_iree.ctc_paths(*backwards, len(log_probs) - lattice.steps).flip(0, 2)
    passes = (alpha.transpose(0, 1) + beta + loss).exp()
    passes = passes.masked_fill(lattice.scores.isneginf(), 0)
    shares = torch.zeros_like(log_probs).scatter_add_(2, lattice.labels.expand_as(passes), passes)
    # As in PyTorch, an impossible target or class has no gradient to speak of.
    shares = shares.masked_fill(loss.isinf() | log_probs.isneginf(), math.nan)
    unused = torch.arange(len(log_probs))[:, None, None] >= lattice.steps
    unused = unused | loss.isposinf() if zero_infinity else unused
    return ((log_probs.exp() - shares) * grad[:, None]).masked_fill(unused, 0)
