"""Ops that run as PyTorch itself defines them in terms of other ops."""

from collections.abc import Callable
from typing import Any

from ..compat import torch as internals
from ..compat.torch import Op
from .registry import aten, composite, functional_form


def borrow(find: Callable[[Op], Any], names: str, **traits: Any) -> None:
    """Registers PyTorch's definition for each functional overload of these ops that has one."""
    for name in names.split():
        for op in internals.overloads(getattr(aten, name)):
            if functional_form(op) is op and find(op) is not None:
                composite(op, **traits)(find(op))


# The CPU runs these very definitions, so they check their arguments and lay out their results as it does.
borrow(
    internals.explicit_kernel,
    """
    masked_scatter_backward
    select_scatter slice_scatter diagonal_scatter as_strided_scatter as_strided_copy view_copy allclose
    _unsafe_masked_index _unsafe_masked_index_put_accumulate
    """,
    data_dependent=True,
    takes_complex=True,
)
# What these do depends neither on their operands' offsets nor on the size of their storages.
borrow(
    internals.explicit_kernel,
    """
    select_backward slice_backward diagonal_backward
    alias_copy detach_copy diagonal_copy expand_copy permute_copy select_copy slice_copy split_copy
    split_with_sizes_copy squeeze_copy t_copy transpose_copy unbind_copy unfold_copy unsqueeze_copy
    _reshape_copy rot90 diag_embed block_diag _chunk_cat dist
    """,
    data_dependent=True,
    takes_complex=True,
    one_program=True,
)
borrow(internals.explicit_kernel, "narrow_copy", one_program=True, takes_complex=True)


def _as_on_cpu(*ops: Op) -> None:
    """Registers PyTorch's definition of these very overloads, in place or not."""
    for op in ops:
        if kernel := internals.explicit_kernel(op):
            composite(op, data_dependent=True, takes_complex=True)(kernel)


_as_on_cpu(aten.softmax.int_out, aten.log_softmax.int_out, aten.polygamma_.default)

_FOREACH = """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min clone copy cos cosh div erf erfc exp expm1 floor
    frac lerp lgamma log log10 log1p log2 max maximum minimum mul neg norm pow powsum reciprocal round rsqrt sigmoid
    sign sin sinh sqrt sub tan tanh trunc zero
"""
for _name in _FOREACH.split():
    for _packet in filter(None, (getattr(aten, f"_foreach_{_name}{end}", None) for end in ("", "_"))):
        _as_on_cpu(*internals.overloads(_packet))
