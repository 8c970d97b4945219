"""Products with integer weights. None makes a dequantised copy of them."""

import functools
from typing import NamedTuple

import torch

from ..compat import torch as internals
from ..core import strides as st
from ..graph.expr import Expr, arange, const, matmul
from ..graph.nodes import Anchor
from .context import has_quantized_kernels, result
from .registry import aten, rule

# PyTorch packs columns in multiples of this.
_PACKED_COLUMNS = 16


@rule(aten._int_mm, any_size=True)
def int_mm(a: Expr, b: Expr) -> Expr:
    return matmul(a, b, of_bytes=has_quantized_kernels())


@rule(aten._weight_int8pack_mm)
def int8_linear(x: Expr, weight: Expr, scales: Expr) -> Expr:
    return int_mm(x, weight.transpose()) * scales


class _Blocks(NamedTuple):
    """A `number` of blocks of `width` columns each, from column `start` on, as PyTorch packs them.

    A block has a run of bytes for each k. A byte holds two neighbouring columns if they are `paired`, or else one
    from each half of the block.
    """

    start: int
    number: int
    width: int
    paired: bool

    def split(self, x: Expr) -> Expr:
        """A view whose dimension 1, of columns, has become three: block, nibble and byte."""
        x = x.narrow(1, self.start, self.number * self.width)
        if self.paired:
            return x.unflatten(1, self.number, self.width // 2, 2).transpose(2, 3)
        return x.unflatten(1, self.number, 2, self.width // 2)

    def bytes(self, packed: Expr) -> Expr:
        """Their part of a dense packed weight, by block, k and byte."""
        return packed.narrow(0, self.start, self.number * self.width).reshape(self.number, -1, self.width // 2)


@functools.cache
def _whole_block() -> tuple[int, bool]:
    """PyTorch's layout depends on the processor, so this reads the width and the pairing off a small weight."""
    with internals.unobserved():
        weight = torch.tensor([[0, 15], [1, 15]], dtype=torch.int32, device="cpu").repeat(256, 1)
        packed = aten._convert_weight_to_int4pack_for_cpu(weight, 1).flatten().tolist()
    return 2 * packed.index(255), packed[0] != 0


def _blocks(columns: int) -> list[_Blocks]:
    width, paired = _whole_block()
    count, rest = divmod(columns, width)
    return [x for x in (_Blocks(0, count, width, paired), _Blocks(count * width, 1, rest, True)) if x.number * x.width]


@rule(aten._convert_weight_to_int4pack_for_cpu)
def pack_int4(weight: Expr, inner_k_tiles: int) -> Expr:
    packed = Expr.blank(result().shape, torch.uint8)
    for blocks in _blocks(weight.shape[0]):
        low, high = (blocks.split(weight.transpose()).select(2, i).transpose(0, 1) for i in (0, 1))
        blocks.bytes(packed).assign((low | high << const(4, torch.int32)).to(torch.uint8))
    return packed


def _has_whole_groups(x: torch.Tensor, packed: torch.Tensor, group: int, factors: torch.Tensor) -> bool:
    """PyTorch checks none of this, and reads past the ends of what it is given."""
    if min(x.ndim, packed.ndim, factors.ndim) < 2:
        return True
    whole = x.shape[1] == factors.shape[0] * group and packed.shape[0] % _PACKED_COLUMNS == 0
    return whole and factors.dtype == x.dtype and factors.is_contiguous()


@rule(aten._weight_int4pack_mm_for_cpu, when=_has_whole_groups)
def int4_linear(x: Expr, packed: Expr, group: int, factors: Expr) -> Expr:
    """Dimensions are row, block, nibble and byte, and then the two of the sum: group, and k within it."""
    (rows, depth), dtype = x.shape, result().dtype
    if not depth:
        return const(0, dtype)
    product = Expr.blank(result().shape, dtype)
    x = x.widen().realize(st.dense(x.shape)).reshape(rows, 1, 1, 1, -1, group)
    packed, factors = (held.realize(st.dense(held.shape)) for held in (packed, factors))
    fifteen, eight = const(15, torch.int32), const(8, torch.int32)
    for blocks in _blocks(product.shape[1]):
        both = blocks.bytes(packed).transpose().unflatten(2, -1, group).unsqueeze(1)
        steps = ((both >> (arange(2, 1, 5) * 4).to(torch.int32) & fifteen) - eight).to(torch.float32)
        scale, zero = (blocks.split(factors.select(2, i)).movedim(0, -1).unsqueeze(-1) for i in (0, 1))
        terms = x * (steps * scale + zero)
        if has_quantized_kernels():
            kernel = Anchor("quantized", terms.shape, (4, 5), identity=object())
            sums = Expr("reduce", terms.dtype, kernel.row_shape, (terms,), "sum", kernel)
        else:
            sums = terms.sum((4, 5))
        blocks.split(product).unsqueeze(-1).unsqueeze(-1).assign(sums.to(dtype))
    return product
