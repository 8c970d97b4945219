"""A kernel as plain data. The spec is the cache key, and the only input of the compiler.

A kernel is a loop nest over strided views of flat storages. Sizes, offsets, strides and numbers are
not in the spec: they are the launch's scalars, in this order:

1. the size of each loop dimension;
2. for each access, its offset and one stride per dimension, in elements;
3. the value of each ``scalar`` node.

| kind        | ranks            | loops                                                          |
|-------------|------------------|----------------------------------------------------------------|
| `map`       | (outer, 0)       | elementwise; vector lanes along the last outer dimension       |
| `rows`      | (outer, row)     | reductions over the row; lanes along the last row dimension    |
| `columns`   | (outer, row)     | rows run in order; lanes along the last outer dimension        |
| `serial`    | (outer, row)     | rows run in order; no lanes                                    |
| `matmul`    | (batch, m, n, k) | accesses 0 and 1 are contracted over k; lanes along the last n |
| `windows`   | (batch, m, n, k) | a convolution's `matmul`: every access has a stride for each n |
| `stencil`   | (batch, 3, 4)    | a convolution of few channels: batch, space, channel and taps  |
| `quantized` | (4, 2)           | a sum over groups of k, of floats times weights of four bits   |
| `attention` | (3, 1, 1, 1)     | batch, queries, keys, features: a softmax between two products |
| `routine`   | (sizes,)         | its own: the last node names an algorithm, such as `sort`      |

Only IREE's CPU backend is given `windows` and `stencil`. Their access 1 is the input. It may be followed by a
``bound`` for each dimension of space: the input's coordinate along it. The input reads as zero unless that lies between
zero and its size. The first scalars are that size and the input's stride, for each bound in turn. A stencil has three
bounds, and its lanes run along the last dimension of the batch if access 1 is ``unit``, or else along that of space.

Only IREE's backend is given `attention`. Its loads are contiguous along the features, or a mask's along
the keys. Its one integer scalar says how far past a query's position a key can lie and still be visible.
Each of its `matmul` nodes has the dimension that it sums over as its `attr`.

`attention_backward` has the same loops and the same terms, and five products. It stores three of them as they are: the
gradients of the queries, keys and values. The last two are summed over the last dimension of the batch too, along which
query heads share keys. `kernels/attention.py` names the parts of both kinds.

Only IREE's CPU backend is given `quantized`, or a `matmul` whose right operand is int8. The dimensions of `quantized`
are row, block, nibble, byte, group and k. It loads dense float32 rows, bytes, scales, and the zero after each scale.

A `routine` too is only for IREE's CPU backend. Each of its bindings is an operand, with the access of the same number.
The class of its name in `kernels/cpu` says what they and the sizes mean.
"""

import hashlib
import itertools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

Kind = Literal[
    "map", "rows", "columns", "serial", "matmul", "windows", "stencil", "quantized", "attention", "attention_backward",
    "routine",
]  # fmt: skip
Stride = Literal["fixed", "unit", "any", "across", "bound", "pair"]
Number = bool | int | float

MAX_HEAD_SIZE = 256
# The most storages that ops are merged into one kernel for, on any device; IREE's HAL module allows 32 bindings.
MAX_STORAGES = 24
# The most local memory that a CPU kernel uses.
SCRATCH_BYTES = 1 << 19
# A stencil holds a band of its input in this much of it, and has at most this many taps in a plane.
BAND_BYTES = 3 << 16
MAX_TAPS = 1024


class Binding(NamedTuple):
    """A storage argument, with the element type that the kernel reads its bytes as."""

    dtype: str
    written: bool


class Access(NamedTuple):
    """An affine index. Only the class of its stride along the lanes is compiled in.

    ``across`` marks a load whose unit stride runs along the dimension before the lanes (k, in a matmul). The left
    operand of `windows` is ``unit`` if it is contiguous along all of k. A stencil's row is all of space. ``pair`` is a
    stride of two, in complex numbers; a store with it is followed by that of the imaginary parts, or is that one.
    """

    step: Stride
    per_row: bool


class Node(NamedTuple):
    """One value, computed from the earlier nodes ``args``.

    ``attr`` is (binding, access) for ``load``, (access,) for ``position``, (binding,) for ``take``,
    (ordinal,) for ``scalar``, and the number's text for ``const``.
    """

    op: str
    dtype: str
    args: tuple[int, ...] = ()
    attr: tuple = ()


class Store(NamedTuple):
    """Writes node ``value`` at ``access``, or else at the element that node ``index`` names."""

    binding: int
    value: int
    access: int | None = None
    index: int | None = None  # type: ignore[assignment]
    mask: int | None = None
    combine: str | None = None

    @property
    def nodes(self) -> list[int]:
        return [node for node in (self.value, self.index, self.mask) if node is not None]


class Geometry(NamedTuple):
    """A launch's scalars, split into their three parts."""

    sizes: Sequence[int]
    accesses: list[tuple[int, Sequence[int]]]
    values: Sequence[Number]


class Grid(NamedTuple):
    """One dispatch of a kernel: its workgroups, and the `words` that they read.

    The words are the launch's scalars, then those that its schedule defines: on the CPU, three. `microseconds` is a
    rough time on one CPU core, where that is known. A GPU's kernel may have several functions, of which this runs
    `entry`, and may take `scratch_bytes` of memory that the launch's dispatches share.
    """

    words: Sequence[Number]
    groups: int
    microseconds: float = 0.0
    entry: int = 0
    scratch_bytes: int | None = None


class Spec(NamedTuple):
    kind: Kind
    ranks: tuple[int, ...]
    bindings: tuple[Binding, ...]
    accesses: tuple[Access, ...]
    nodes: tuple[Node, ...]
    stores: tuple[Store, ...]

    @property
    def rank(self) -> int:
        return sum(self.ranks)

    @property
    def groups(self) -> list[slice]:
        """The loop dimensions of each of the `ranks`."""
        return [slice(end - rank, end) for end, rank in zip(itertools.accumulate(self.ranks), self.ranks)]

    def extents(self, sizes: Sequence[int]) -> list[int]:
        """How many points each group of dimensions has in a launch."""
        return [math.prod(sizes[group]) for group in self.groups]

    @property
    def operand_rank(self) -> int:
        """The axes of an operand of the kernel's function: (outer), (outer, row), or a product's three."""
        return min(sum(map(bool, self.ranks)), 3)

    @property
    def written(self) -> list[int]:
        return [i for i, binding in enumerate(self.bindings) if binding.written]

    @property
    def results(self) -> list[int]:
        """The nodes that the kernel's function returns: what its stores need."""
        return [node for store in self.stores for node in store.nodes]

    @property
    def parameters(self) -> list[int]:
        """The nodes that are, or bring, an argument of the kernel's function."""
        return [i for i, node in enumerate(self.nodes) if node.op in ("load", "position", "scalar", "take")]

    @property
    def value_dtypes(self) -> list[str]:
        return [node.dtype for node in self.nodes if node.op == "scalar"]

    @property
    def geometry_length(self) -> int:
        return self.rank + len(self.accesses) * (self.rank + 1)

    def geometry(self, scalars: Sequence) -> Geometry:
        rank, end = self.rank, self.geometry_length
        accesses = [(scalars[i], scalars[i + 1 : i + 1 + rank]) for i in range(rank, end, rank + 1)]
        return Geometry(scalars[:rank], accesses, scalars[end:])

    def __str__(self) -> str:
        lines = [f"{self.kind}{list(self.ranks)}"]
        for i, node in enumerate(self.nodes):
            operands = [f"%{arg}" for arg in node.args] + [str(item) for item in node.attr]
            if node.op in ("load", "position"):
                operands.append(self.accesses[node.attr[-1]].step)
            lines.append(f"  %{i} = {node.op}({', '.join(operands)}) : {node.dtype}")
        return "\n".join(lines + [f"  {store}" for store in self.stores])


REDUCTIONS = ("sum", "prod", "max", "min")
SCANS = ("cumsum", "cumprod")


def key_of(symbol: str) -> int:
    """The word by which a CPU module's function `locate` knows one of its kernels."""
    return int.from_bytes(hashlib.sha256(symbol.encode()).digest()[:8], "little", signed=True)


def entry_symbol(symbol: str, entry: int) -> str:
    """The name of one of a kernel's functions."""
    return f"{symbol}_{entry}" if entry else symbol
