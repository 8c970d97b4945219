"""Whether a result agrees with eager's.

Values must be within `torch.testing`'s default tolerance of eager's. Where two orders of rounding differ
by more, float64 decides: the result may be off by that tolerance plus `_SLACK` times eager's own error.
On an ill-conditioned sample that error is a matter of luck, so the last resort is its largest on nearby inputs.
"""

import functools

import torch
from torch.testing._comparison import default_tolerances
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils._pytree import tree_leaves

import eager_iree

from .cases import is_strided

_SLACK = 4

UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
UNINITIALISED |= {"resize_", "resize_as_"}
# PyTorch does not say which of several equal elements these name.
_ANY_OF_EQUALS = {"sort", "argsort", "topk", "kthvalue", "mode"}


def snapshot(value):
    """The leaves of a result, each tensor as (its values on the host, its strides)."""

    def read(x):
        if not isinstance(x, torch.Tensor):
            return x
        if not is_strided(x):
            return x.detach() if x.is_meta else x.detach().to_dense(), None
        strides = [stride for size, stride in zip(x.shape, x.stride()) if size > 1] if x.numel() else []
        return x.detach().cpu() if x.device.type == "iree" else eager_iree.unwrap(x.detach()), strides

    return [read(leaf) for leaf in tree_leaves(value)]


def _names_equal_elements(source, actual, expected):
    for dim in range(source.ndim):
        ours, theirs = (x if x.ndim == source.ndim else x.unsqueeze(dim) for x in (actual, expected))
        fits = all(ours.shape[d] == source.shape[d] for d in range(source.ndim) if d != dim)
        if fits and all(0 <= x.min() <= x.max() < source.shape[dim] for x in (ours, theirs)):
            distinct = ours.sort(dim).values.diff(dim=dim).ne(0).all()
            if distinct and source.gather(dim, ours).equal(source.gather(dim, theirs)):
                return True
    return False


def _is_as_accurate(entry, actual, expected, exact, nearby=()):
    """`nearby` has pairs like (`expected`, `exact`), for inputs that are one rounding away."""
    if not isinstance(exact, tuple) or exact[0].shape != actual.shape:
        return False
    rtol, atol = default_tolerances(expected)
    exact = exact[0]

    def size(x):
        x = x.abs().nan_to_num(0, 0)
        return x if isinstance(entry, UnaryUfuncInfo | BinaryUfuncInfo) else x.max()

    theirs = size(expected.to(exact.dtype) - exact)
    runs = [(narrow, wide) for (narrow, _), (wide, _) in nearby if narrow.shape == wide.shape == exact.shape]
    if len(runs) > 2:
        errors, half = (
            torch.stack([size(narrow - wide) for narrow, wide in runs]),
            torch.finfo(expected.dtype).eps ** 0.5,
        )
        moves, ordered = torch.stack([size(wide - exact) for _, wide in runs]), errors.sort(0).values
        # A discontinuity says nothing about rounding. It changes half of the digits, and its errors repeat.
        is_noise = (ordered.diff(dim=0) > half * ordered[1:]).all(0)
        theirs = theirs.maximum(errors.where(is_noise | (errors.maximum(moves) < half * size(exact)), 0).amax(0))
    near = (actual.to(exact.dtype) - exact).abs() <= atol + rtol * exact.abs() + _SLACK * theirs
    return bool(((near & exact.isfinite()) | torch.isclose(actual, expected, rtol, atol, equal_nan=True)).all())


def difference(entry, actual, expected, source, in_float64, values=True, nearby=list):
    """Describes the first difference between two snapshots, if any.

    `in_float64()` gives a third. `nearby()` gives pairs of them, eager's and float64's, for slightly moved inputs.
    """
    if len(actual) != len(expected):
        return f"{len(actual)} results, not {len(expected)}"
    for number, (ours, theirs) in enumerate(zip(actual, expected)):
        if not (isinstance(ours, tuple) and isinstance(theirs, tuple)):
            if type(ours) is not type(theirs) or repr(ours) != repr(theirs):
                return f"result {number} is {ours!r}, not {theirs!r}"
            continue
        (ours, our_strides), (theirs, their_strides) = ours, theirs
        layouts = (ours.dtype, list(ours.shape), our_strides), (theirs.dtype, list(theirs.shape), their_strides)
        if layouts[0] != layouts[1]:
            return f"result {number} has dtype, shape and strides {layouts[0]}, not {layouts[1]}"
        if ours.dtype is torch.complex32:
            ours, theirs = ours.cfloat(), theirs.cfloat()
        if not values or entry.name in UNINITIALISED or ours.is_meta or torch.equal(ours, theirs):
            continue
        try:
            torch.testing.assert_close(ours, theirs, equal_nan=True)
        except AssertionError as error:
            if ours.dtype is torch.int64 and entry.name in _ANY_OF_EQUALS:
                excused = _names_equal_elements(source, ours, theirs)
            elif (ours.is_floating_point() or ours.is_complex()) and len(exact := in_float64()) == len(actual):
                is_as_accurate = functools.partial(_is_as_accurate, entry, ours, theirs, exact[number])
                excused = is_as_accurate() or is_as_accurate(
                    [(narrow[number], wide[number]) for narrow, wide in nearby() if len(narrow) == len(actual)]
                )
            else:
                excused = False
            if not excused:
                return f"result {number}: {' '.join(str(error).split())}"
    return None
