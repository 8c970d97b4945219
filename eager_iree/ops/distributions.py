"""Random ops whose parameters are tensors.

Each takes from PyTorch's generator the very noise that its CPU kernel would, and shapes it on the device. None
draws before it knows that the call is valid, so a fallback finds the generator as it was. Samplers that reject
some of their noise (Poisson, binomial, gamma) cannot be split in this way, and have no rule.
"""

import functools
import math

import torch
from torch import Generator, Tensor

from ..core import dtypes
from ..core import strides as st
from .registry import Unsupported, aten, composite, rule


def _require(holds: bool | Tensor, reason: str) -> None:
    if not holds:
        raise Unsupported(reason)


def _broadcast(*tensors: Tensor) -> st.Shape:
    shapes = [st.pad(x.shape, max(x.ndim for x in tensors), 1) for x in tensors]
    _require(all(len(set(sizes) - {1}) <= 1 for sizes in zip(*shapes)), "its operands do not broadcast")
    return st.broadcast(*shapes)


def _is_float(x: Tensor) -> bool:
    return x.is_floating_point() and x.dtype in dtypes.NAMES


def _output(out: Tensor | None, shape: st.Shape, dtype: torch.dtype) -> Tensor:
    if out is None:
        return torch.empty(shape, dtype=dtype)
    _require(out.shape == shape or not out.numel(), "its out= tensor has elements, and another shape")
    return out if out.shape == shape else out.resize_(shape)


@composite(aten.bernoulli_.Tensor, data_dependent=True)
def bernoulli_into(target: Tensor, p: Tensor, generator: Generator | None) -> Tensor:
    if not target.numel():
        return target
    _require(_is_float(p) and _broadcast(target, p) == target.shape, "its probabilities are not floats that fit it")
    _require(target.dtype in dtypes.NAMES, f"kernels do not compute in {target.dtype}")
    _require(all(stride or size == 1 for size, stride in zip(target.shape, target.stride())), "it overlaps itself")
    _require(((p >= 0) & (p <= 1)).all(), "a probability is outside [0, 1]")
    noise = torch.empty_like(target, dtype=dtypes.widened(p.dtype)).uniform_(generator=generator)
    return target.copy_(noise < p.to(noise.dtype))


@composite(aten.bernoulli.default, aten.bernoulli.out, data_dependent=True)
def bernoulli(p: Tensor, generator: Generator | None, out: Tensor | None = None) -> Tensor:
    return bernoulli_into(_output(out, p.shape, p.dtype), p, generator)


composite(aten.bernoulli.Tensor, data_dependent=True)(
    lambda like, p, generator: bernoulli_into(torch.empty_like(like), p, generator)
)


@composite(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor, data_dependent=True)
@composite(
    aten.normal.Tensor_float_out, aten.normal.float_Tensor_out, aten.normal.Tensor_Tensor_out, data_dependent=True
)
def normal(mean: Tensor | float, std: Tensor | float, generator: Generator | None, out: Tensor | None = None) -> Tensor:
    given = [x for x in (mean, std) if isinstance(x, Tensor)]
    _require(_is_float(given[0] if out is None else out), "its result is not of a floating-point type")
    if not isinstance(std, Tensor):
        _require(std >= 0, "its deviation is negative")
        shape = _broadcast(*given, *([] if out is None else [out]))
        return _output(out, shape, given[0].dtype).normal_(0, std, generator=generator).add_(mean)
    _require(not std.numel() or (std >= 0).all(), "a deviation is negative")
    out = _output(out, _broadcast(*given), given[0].dtype)
    shift = mean if isinstance(mean, Tensor) else torch.full((), mean, dtype=out.dtype)
    return out.normal_(generator=generator).mul_(std).add_(shift)


@composite(aten.rrelu_with_noise.default, aten.rrelu_with_noise.out, data_dependent=True)
def rrelu(
    x: Tensor,
    noise: Tensor,
    low: float,
    high: float,
    training: bool,
    generator: Generator | None,
    out: Tensor | None = None,
) -> Tensor:
    _require(_is_float(x) and noise.shape == x.shape, "it takes floats, and noise of their shape")
    _require(out is None or out.dtype == x.dtype, "its out= tensor has another dtype")
    if not training:
        return aten.leaky_relu.out(x, (low + high) / 2, out=_output(out, x.shape, x.dtype))
    _require(x.dtype is not torch.float16 and noise.dtype == x.dtype, "PyTorch has no kernel for its dtypes")
    _require(low <= high and noise.is_contiguous(), "its bounds are out of order, or its noise is not contiguous")
    out, leaks = _output(out, x.shape, x.dtype), x <= 0
    # Only the elements that leak draw a slope.
    drawn = torch.empty(int(leaks.count_nonzero()), dtype=torch.float64).uniform_(low, high, generator=generator)
    slopes = torch.ones(x.shape, dtype=dtypes.widened(x.dtype))
    slopes = slopes.masked_scatter(leaks, drawn.to(slopes.dtype))
    noise.copy_(slopes)
    return out.copy_(x * slopes)


composite(aten.rrelu_with_noise_.default, data_dependent=True)(lambda x, *rest: rrelu(x, *rest, out=x))  # type: ignore[misc]


@functools.cache
def define_running_total() -> torch.library.Library:
    """Defines an op that `multinomial` needs, once. Importing must register nothing.

    `cumsum` keeps a float64 total, and `multinomial` a float32 one. Among many classes, they pick different ones.
    """
    library = torch.library.Library("eager_iree", "FRAGMENT")
    library.define("running_total(Tensor self) -> Tensor")
    library.impl("running_total", lambda x: torch.tensor(x.numpy().cumsum(-1), device="cpu"), "CPU")
    rule(torch.ops.eager_iree.running_total.default, any_size=True)(lambda x: x.scan("cumsum", -1))
    return library


@composite(aten.multinomial.default, aten.multinomial.out, data_dependent=True)
def multinomial(
    weights: Tensor, count: int, replacement: bool, generator: Generator | None, out: Tensor | None = None
) -> Tensor:
    _require(_is_float(weights) and weights.ndim in (1, 2), "it takes a vector or a matrix of floats")
    classes, shape = weights.shape[-1], (*weights.shape[:-1], count)
    _require(0 < classes <= 1 << 24 and count > 0 and (replacement or count <= classes), "a count is out of range")
    _require(out is None or out.dtype is torch.int64, "its out= tensor is not int64")
    least, most = weights.aminmax(dim=-1)
    _require(((least >= 0) & (most > 0) & (most < math.inf)).all(), "its weights are not a distribution")
    out = None if out is None else _output(out, shape, torch.int64)
    if replacement and count > 1:
        totals = torch.ops.eager_iree.running_total(weights.to(dtypes.widened(weights.dtype)).contiguous())
        noise = torch.empty(shape, dtype=torch.float64).uniform_(generator=generator)
        chosen = torch.searchsorted((totals / totals[..., -1:]).double(), noise).clamp_max(classes - 1)
    else:
        # The winners of a race in which each class takes an exponential time at its own rate.
        speeds = weights / torch.empty_like(weights).exponential_(generator=generator)
        chosen = speeds.argmax(-1, keepdim=True) if count == 1 else speeds.topk(count)[1]
    return chosen if out is None else out.copy_(chosen)
