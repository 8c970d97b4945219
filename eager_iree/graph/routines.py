"""Calls of routines: kernels that are whole algorithms, for what expressions cannot say."""

from collections.abc import Sequence
from typing import NamedTuple

from ..core import dtypes
from ..core.spec import Access, Binding, Node, Number, Spec, Store
from .expr import Expr
from .lower import SizedSpec, offset_patches
from .nodes import Buffer, Write


class RoutineCall(NamedTuple):
    """`sources` are the buffers that must be filled first. Without a `name`, it only waits for them."""

    sources: list[Buffer]
    name: str = ""
    sizes: Sequence[int] = ()
    inputs: Sequence[Expr] = ()
    outputs: Sequence[Expr] = ()
    options: tuple = ()


def run_routine(
    name: str, sizes: Sequence[int], inputs: Sequence[Expr], outputs: Sequence[Expr], *options: object
) -> None:
    """Fills `outputs`: loads of temporaries, of which only the first may have other writes. `options` compile in."""
    assert all(output.op == "load" and output.attr.buffer.slot is None for output in outputs)
    loads = [x.realize() for x in inputs]
    if odd := {x.dtype for x in loads} - dtypes.NAMES.keys():
        raise NotImplementedError(f"the routine `{name}` does not take {odd.pop()}")
    older = [output.attr.buffer.over for output in outputs if output.attr.buffer.over is not None]
    call = RoutineCall([x.attr.buffer for x in loads] + older, name, sizes, loads, outputs, options)
    for output in outputs:
        output.attr.buffer.writes.append(Write(output.attr, output.shape, Expr("routine", output.dtype, (), attr=call)))
        call = RoutineCall([outputs[0].attr.buffer])


def dense_rows(x: Expr) -> Expr:
    """`x` as a load that is contiguous along its last dimension."""
    held = x if x.op == "load" else x.stored
    return held if held is not None and (x.shape[-1] == 1 or held.attr.strides[-1] == 1) else x.copy()


def lower_routine(call: RoutineCall) -> SizedSpec:
    operands = [*call.inputs, *call.outputs]
    rank = max(len(call.sizes), *(x.ndim for x in operands))
    scalars: list[Number] = [*call.sizes, *[1] * (rank - len(call.sizes))]
    patches = []
    for x in operands:
        patches += offset_patches(x.attr, len(scalars))
        scalars += [x.attr.offset, *x.attr.strides, *[0] * (rank - x.ndim)]
    count, names = len(call.inputs), [dtypes.NAMES[x.dtype] for x in operands]
    nodes = [Node("load", name, (), (number, number)) for number, name in enumerate(names[:count])]
    spec = Spec(
        "routine",
        (rank,),
        tuple(Binding(name, number >= count) for number, name in enumerate(names)),
        (Access("any", False),) * len(operands),
        (*nodes, Node(call.name, names[count], tuple(range(count)), call.options)),
        tuple(Store(number, count, number) for number in range(count, len(operands))),
    )
    return SizedSpec(spec, [x.attr.buffer.memory for x in operands], scalars, patches)
