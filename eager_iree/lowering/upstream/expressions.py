"""The decomposition of last resort: a tuned rule's expressions, spelled out as plain ATen ops on tensors.

It serves ops that neither torch-mlir nor PyTorch defines in terms of others, such as the special functions.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...core import dtypes
from ...core import strides as st
from ...core.spec import Number
from ...core.storage import Meta
from ...graph.nodes import Argument, Buffer, Place, Value, Write, walk
from ...ops.registry import Unsupported
from .. import rules
from ..call import Call

# Other nodes have the name of their function.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "quotient": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "expand": lambda x: x,
}
_REDUCTIONS = {"sum": "sum", "prod": "prod", "max": "amax", "min": "amin"}


class Expansion:
    """One plan's expressions. Making one raises `Unsupported` if its rule does."""

    def __init__(self, call: Call, results: Sequence[Meta | None]) -> None:
        self._buffers = [Buffer(0, operand.layout.dtype, slot) for slot, operand in enumerate(call.operands)]
        loads = [rules.load(buffer, operand.layout.meta) for buffer, operand in zip(self._buffers, call.operands)]
        self._values, self._checks = rules.apply_rule(call, loads, 0, results)
        if any(buffer.writes for buffer in self._buffers):
            raise Unsupported("its rule writes an operand")

    def evaluate(self, tensors: Sequence[Tensor], numbers: Sequence[Number]) -> list[Tensor | None]:
        """Each result, in any shape of its size or that broadcasts to it."""
        spans = [x.as_strided((st.span(x.shape, x.stride()),), (1,)) for x in tensors]
        evaluator = _Evaluator(dict(zip(self._buffers, spans)), numbers)
        for bad, reason in self._checks:
            if evaluator.value(bad).item():
                raise Unsupported(reason)
        return [None if value is None else evaluator.value(value) for value in self._values]


def _positions(shape: Sequence[int], place: Place) -> Tensor:
    total = torch.full((), place.offset, dtype=torch.int64)
    for dim, (size, stride) in enumerate(zip(shape, st.pad(place.strides, len(shape)))):
        if stride and size > 1:
            total = total + (torch.arange(size) * stride).view(size, *[1] * (len(shape) - 1 - dim))
    return total


def _window(flat: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    """A view with a size of 1 wherever it would repeat an element. Backward strides make it a copy."""
    sizes = [size if stride else min(size, 1) for size, stride in zip(shape, strides)]
    first = offset + sum((size - 1) * stride for size, stride in zip(sizes, strides) if stride < 0)
    view = flat.as_strided(sizes, [abs(stride) for stride in strides], int(flat.storage_offset()) + first)
    backward = [dim for dim, stride in enumerate(strides) if stride < 0]
    return view.flip(backward) if backward else view


class _Evaluator:
    """Its tensors are as small as broadcasting allows, until `value` gives one out."""

    def __init__(self, operands: dict[Buffer, Tensor], numbers: Sequence[Number]) -> None:
        self._flat, self._numbers = operands, numbers
        self._known: dict[Value, Tensor] = {}

    def value(self, root: Value) -> Tensor:
        for node in walk([root]):
            if node not in self._known:
                self._known[node] = self._compute(node, *[self._known[arg] for arg in node.args])
        return self._known[root].expand(root.shape)

    def _compute(self, node: Value, *args: Tensor) -> Tensor:
        if node.op in ("const", "scalar"):
            number = self._numbers[node.attr.slot] if isinstance(node.attr, Argument) else node.attr
            return torch.full((), dtypes.convert(number, node.dtype), dtype=node.dtype)
        if node.op == "load":
            return _window(
                self._contents(node.attr.buffer, node.dtype), node.shape, node.attr.strides, node.attr.offset
            )
        if node.op == "position":
            return _positions(node.shape, node.attr)
        if node.op == "take":
            return self._contents(node.attr, node.dtype).index_select(0, args[0].reshape(-1)).view(args[0].shape)
        if node.op == "cast":
            return args[0].to(node.dtype)
        if node.op == "matmul":
            return self._product(node)
        if node.op in ("reduce", "scan"):
            return self._along_rows(node, args[0])
        return (_FUNCTIONS.get(node.op) or getattr(torch, node.op))(*args)

    def _along_rows(self, node: Value, x: Tensor) -> Tensor:
        assert node.anchor is not None
        dims, x = node.anchor.dims, x.expand(node.anchor.domain)
        if node.anchor.kind == "attention":
            raise Unsupported("its rule needs the attention kernel")
        if node.op == "scan":
            return getattr(torch, node.attr)(x, dims[0], dtype=node.dtype)
        for group in dims if node.attr == "prod" else [list(dims)]:
            x = getattr(torch, _REDUCTIONS[node.attr])(x, group, keepdim=True)
        return x.to(node.dtype)

    def _product(self, node: Value) -> Tensor:
        left, right, depth, dtype = node.attr[:4]
        whole, operands = (*node.shape, *depth), []
        for place in left, right:
            x = _window(self._contents(place.buffer, dtype), whole, place.strides, place.offset).to(node.dtype)
            operands.append(x.expand(*x.shape[: node.ndim], *depth).flatten(node.ndim))
        return torch.einsum("...k,...k->...", *operands)

    def _contents(self, buffer: Buffer, dtype: torch.dtype) -> Tensor:
        if buffer not in self._flat:
            # The element past the end takes the writes that are masked off.
            flat = torch.empty(buffer.numel + 1, dtype=buffer.dtype)
            for write in buffer.writes:
                self._store(flat, write)
            self._flat[buffer] = flat
        return self._flat[buffer] if dtype == buffer.dtype else self._flat[buffer].view(dtype)

    def _store(self, flat: Tensor, write: Write) -> None:
        value, place = self.value(write.value).expand(write.shape), write.place
        strides = st.pad(place.strides, len(write.shape))
        in_order = all(stride > 0 or size == 1 for size, stride in zip(write.shape, strides))
        if write.index is None and write.mask is None and write.combine is None and in_order:
            _window(flat, write.shape, st.significant(write.shape, strides), place.offset).copy_(value)
            return
        index = _positions(write.shape, place) if write.index is None else self.value(write.index)
        if write.mask is not None:
            index = torch.where(self.value(write.mask), index, len(flat) - 1)
        index, value = index.expand(write.shape).reshape(-1), value.reshape(-1)
        if write.combine in (None, "sum"):
            flat.index_put_((index,), value, accumulate=write.combine is not None)
        else:
            flat.scatter_reduce_(0, index, value, _REDUCTIONS[str(write.combine)])
