"""What must hold of an op's indices and divisors. IREE checks neither: it reads or writes wherever an index points,
and a division by zero ends the process."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ...compat import torch as internals
from ...compat.torch import Op
from ...compat.torch_mlir import TensorType
from ...core.program import Dense, Invoke, Program, Scalar
from .builder import ModuleBuilder

aten = torch.ops.aten

_ALONG_DIM = frozenset(
    "gather index_select scatter scatter_add scatter_reduce index_add index_copy index_reduce".split()
)
_PUTS = frozenset("index_put _index_put_impl _unsafe_index_put".split())
_LOSSES = frozenset("nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward".split())
_DIVISIONS = frozenset("div floor_divide remainder fmod".split())
_POOL_GRADIENTS = {
    f"{kind}_pool{rank}d{indexed}_backward": rank
    for kind, indexed in (("max", "_with_indices"), ("adaptive_max", ""), ("fractional_max", ""))
    for rank in (2, 3)
}


class Bounds(NamedTuple):
    """Each element of `indices` is from `low` up to `high`, or is `ignored`. With `wrap`, the op is safe only once
    `high` has been added to the negative ones. `position` is the tensor's, if the op takes a list of them."""

    indices: torch.Tensor
    low: int
    high: int
    ignored: int | None = None
    wrap: bool = False
    position: int | None = None


def _size(x: torch.Tensor, dim: int) -> int:
    return x.shape[dim] if x.dim() else 1


def index_bounds(op: Op, given: dict[str, Any]) -> Iterator[Bounds]:
    """`given` has the arguments of a valid call, by name."""
    name = internals.base_name(op)
    if name in _ALONG_DIM:
        yield Bounds(given["index"], 0, _size(given["self"], given["dim"]))
    elif name in ("index_fill", "take", "put"):
        size = _size(given["self"], given["dim"]) if "dim" in given else given["self"].numel()
        yield Bounds(given["index"], -size, size, wrap=True)
    elif name in _PUTS or name in ("index", "_unsafe_index"):
        for position, (index, size) in enumerate(zip(given["indices"], given["self"].shape)):
            if index is not None:
                yield Bounds(index, -size, size, wrap=name in _PUTS, position=position)
    elif name in _LOSSES:
        yield Bounds(given["target"], 0, given["self"].shape[given["self"].dim() > 1], given["ignore_index"])
    elif name.startswith(("multi_margin_loss", "multilabel_margin_loss")):
        yield Bounds(given["target"], -("label" in name), _size(given["self"], -1))
    elif name in ("embedding", "_embedding_bag", "_embedding_bag_forward_only"):
        yield Bounds(given["indices"], 0, len(given["weight"]))
        if "offsets" in given:
            yield Bounds(given["offsets"], 0, given["indices"].numel() + 1)
    elif name == "embedding_dense_backward":
        yield Bounds(given["indices"], 0, given["num_weights"])
    elif name.startswith("max_unpool"):
        yield Bounds(given["indices"], 0, math.prod(given["output_size"]))
    elif name in _POOL_GRADIENTS:
        yield Bounds(given["indices"], 0, math.prod(given["self"].shape[-_POOL_GRADIENTS[name] :]))
    elif name == "searchsorted" and given.get("sorter") is not None:
        yield Bounds(given["sorter"], 0, given["sorter"].shape[-1])


def divides_integers(op: Op, result: torch.dtype) -> bool:
    return internals.base_name(op) in _DIVISIONS and not result.is_floating_point


@functools.cache
def _survey_module(dtype: torch.dtype) -> Invoke:
    builder, limits = ModuleBuilder(), torch.iinfo(torch.int64)
    vector, single = TensorType((None,), torch.int64), TensorType((), torch.int64)
    x = builder.call(aten.to.dtype, vector, builder.tensor(Dense(0, (None,), dtype), (None,)), torch.int64)
    sought = builder.call(aten.eq.Scalar, TensorType((None,), torch.bool), x, builder.number(Scalar(0, 0, torch.int64)))
    parts = [
        (aten.amin.default, builder.call(aten.masked_fill.Scalar, vector, x, sought, limits.max)),
        (aten.amax.default, builder.call(aten.masked_fill.Scalar, vector, x, sought, limits.min)),
        (aten.amax.default, builder.call(aten.to.dtype, vector, sought, torch.int64)),
    ]
    results = [builder.call(reduce, single, part, [0]) for reduce, part in parts]
    return builder.finish([(node, Dense(slot, (), torch.int64)) for slot, node in enumerate(results, 1)])


def survey_program(count: int, dtype: torch.dtype) -> Program:
    """Of `count` integers and one value, it gives the least and the greatest of those that are not the value, and
    whether any is. One module serves every count."""
    invoke = _survey_module(dtype)
    return Program("guard", (invoke._replace(operands=(Dense(0, (count,), dtype), *invoke.operands[1:])),), 1, 3)
