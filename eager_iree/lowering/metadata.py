"""Asks PyTorch whether a call is valid, and what shapes, strides and dtypes its results have.

Meta kernels accept many invalid calls and get some strides wrong, so the CPU kernel itself is asked,
once per plan, with blank stand-ins that are kept tiny:

- an op that does not care about sizes gets a miniature, with its sizes renamed to 2, 3, 4, ...;
- any other op gets stand-ins of the real size if that is small, or if operands may overlap;
- otherwise fake tensors give the metadata, and a miniature checks the dtypes. Where shrinking breaks
  the call and its dtypes are unusual, it gets stand-ins of the real size after all.

If PyTorch objects, the call is repeated on copies of the real operands for the true verdict.
"""

import contextlib
import math
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import torch

from ..compat import torch as internals
from ..core import strides as st
from ..core.storage import Meta, meta_of
from ..ops.registry import bind
from .call import Call, flatten, substitute

# The most elements that stand-ins of the real size may have.
SMALL = 1 << 13

_SIZE_ARGUMENTS = ("size", "normalized_shape", "input_sizes", "num_weights", "k", "repeats")
_ABOUT_DTYPES = re.compile(r"dtype|scalar type|not implemented for|Input type|should be the same", re.IGNORECASE)
_REJECTIONS = (RuntimeError, IndexError, ValueError, TypeError, AssertionError, ZeroDivisionError, OverflowError)


class Description(NamedTuple):
    """`results` has the shape of the op's return value, with a Meta for each tensor. `targets` are the
    arguments that take its results, after any resizing."""

    results: Any
    targets: list[Meta]


def describe(call: Call, numbers: Sequence[Any], rehearse: Callable[[], tuple[Any, tuple, dict]]) -> Description:
    assert call.rule is not None
    with internals.unobserved():
        try:
            if may_overlap(call) or (not call.rule.any_size and _is_small(call, numbers)):
                return _probe(call, numbers, lambda value: _real_size(call, value))
            return _from_miniature(call, numbers) if call.rule.any_size else _from_fakes(call, numbers)
        except _REJECTIONS:
            pass
    return _description(call, *rehearse())


def _description(call: Call, results: Any, args: Any, kwargs: dict[str, Any]) -> Description:
    metas = substitute(results, lambda value: meta_of(value) if isinstance(value, torch.Tensor) else value)
    return Description(metas, [meta_of(x) for x in call.signature.arguments(call.signature.targets, args, kwargs)])


def _is_small(call: Call, numbers: Sequence[Any]) -> bool:
    if call.operands:
        return sum(math.prod(operand.layout.shape) for operand in call.operands) <= SMALL
    return all(abs(x) <= SMALL for x in flatten([call.args, list(numbers)]) if isinstance(x, int | float))


def may_overlap(call: Call) -> bool:
    """Whether the op writes memory that it also reaches in another way. PyTorch refuses some such calls."""
    for index in call.slots(call.signature.written):
        target = call.operands[index]
        if any(stride == 0 and size > 1 for size, stride in zip(target.layout.shape, target.layout.strides)):
            return True
        for number, other in enumerate(call.operands):
            if number != index and other.base == target.base:
                first, second = sorted((other, target), key=lambda operand: operand.delta)
                apart = (second.delta - first.delta) * first.layout.dtype.itemsize >= first.layout.nbytes
                if not apart and not (other == target and call.rule and call.rule.dynamic):
                    return True
    return False


def _blank(meta: Meta, value: int) -> torch.Tensor:
    flat = torch.full((st.span(meta.shape, meta.strides),), value, dtype=meta.dtype, device="cpu")
    return flat.as_strided(meta.shape, meta.strides)


def _real_size(call: Call, value: int) -> list[torch.Tensor]:
    tensors = []
    storages: dict[int, tuple[int, torch.Tensor]] = {}
    for layout, base, delta in call.operands:
        if base not in storages:
            group = [other for other in call.operands if other.base == base]
            low = min(other.delta for other in group)
            nbytes = max((o.delta - low) * o.layout.dtype.itemsize + o.layout.nbytes for o in group)
            count = -(-nbytes // layout.dtype.itemsize)
            storages[base] = low, torch.full((count,), value, dtype=layout.dtype, device="cpu")
        low, flat = storages[base]
        tensor = torch.empty(0, dtype=layout.dtype, device="cpu")
        tensors.append(tensor.set_(flat.untyped_storage(), delta - low, layout.shape, layout.strides))
    return tensors


def _probe(
    call: Call,
    numbers: Sequence[Any],
    stand_ins: Callable[[int], list[torch.Tensor]],
    rename: Callable[[int], int] = lambda size: size,
) -> Description:
    def attempt(value: int) -> Description:
        args, kwargs = call.fill(stand_ins(value), numbers)
        names = call.signature.names
        args = tuple(substitute(x, rename) if name in _SIZE_ARGUMENTS else x for name, x in zip(names, args))
        kwargs = {name: substitute(x, rename) if name in _SIZE_ARGUMENTS else x for name, x in kwargs.items()}
        return _description(call, call.signature.op(*args, **kwargs), args, kwargs)

    # Zeros are valid indices, and ones are valid divisors.
    try:
        return attempt(0)
    except _REJECTIONS:
        return attempt(1)


def _resized(meta: Meta, shape: Sequence[int]) -> Meta:
    """The same order of strides, with gaps and repeats where they were, for other sizes."""
    old, new, steps = 1, 1, {0: 0, 1: 1}
    for stride, size, resized in sorted(zip(meta.strides, meta.shape, shape)):
        if stride and size > 1:
            steps.setdefault(stride, new * 2)
            old, new = stride * size, steps[stride] * max(resized, 1)
            steps.setdefault(old, new)
    strides = [steps.get(s) or (s and steps[max(k for k in steps if k < s)] + 1) for s in meta.strides]
    return Meta(tuple(shape), tuple(strides), meta.dtype)


def _miniature(call: Call, numbers: Sequence[Any]) -> tuple[Description, dict[int, int]]:
    given = [x for name, x in [*zip(call.signature.names, call.args), *call.kwargs.items()] if name in _SIZE_ARGUMENTS]
    sizes = {size for operand in call.operands for size in operand.layout.shape} | set(flatten(given))
    names = {size: 2 + i for i, size in enumerate(sorted(s for s in sizes if isinstance(s, int) and s > 1))}
    metas = [_resized(o.layout.meta, [names.get(size, size) for size in o.layout.shape]) for o in call.operands]
    found = _probe(call, numbers, lambda value: [_blank(m, value) for m in metas], lambda s: names.get(s, s))
    return found, {small: size for size, small in names.items()}


def _from_miniature(call: Call, numbers: Sequence[Any]) -> Description:
    assert call.rule is not None
    found, sizes = _miniature(call, numbers)
    shape = None
    if call.rule.shape is not None:
        args, kwargs = call.fill([operand.layout.meta for operand in call.operands], numbers)
        positional, named = bind(call.signature.op, call.signature.form, args, kwargs)
        shape = call.rule.shape(*positional, **named)

    def restore(meta: Any) -> Any:
        if not isinstance(meta, Meta):
            return meta
        if shape is None and any(size > 1 and size not in sizes for size in meta.shape):
            raise ValueError("a result has a size of its own")
        return _resized(meta, [sizes.get(size, size) for size in meta.shape] if shape is None else shape)

    targets = []
    for index, meta in zip(call.slots(call.signature.targets), found.targets):
        before, after = call.operands[index].layout.meta, restore(meta)
        targets.append(before if before.shape == after.shape else after)
    return Description(substitute(found.results, restore), targets)


def _has_usual_dtypes(call: Call) -> bool:
    """Whether the operands are of one float dtype, apart from int64 indices."""
    first, *rest = [operand.layout.dtype for operand in call.operands] or [torch.float32]
    return first.is_floating_point and set(rest) <= {first, torch.int64}


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Ignores this thread's warnings. `catch_warnings` would ignore all threads', for good if two overlapped."""
    thread, filters = threading.get_ident(), cast(list, warnings.filters)
    ignore = ("ignore", SimpleNamespace(match=lambda text: threading.get_ident() == thread), Warning, None, 0)
    filters.insert(0, ignore)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            filters.remove(ignore)


def _from_fakes(call: Call, numbers: Sequence[Any]) -> Description:
    try:
        with _quietly():
            _miniature(call, numbers)
    except _REJECTIONS as error:
        # Shrinking breaks many calls, but never by their dtypes.
        if _ABOUT_DTYPES.search(str(error)):
            raise
        if not _has_usual_dtypes(call):
            return _probe(call, numbers, lambda value: _real_size(call, value))
    with internals.fake_tensors():
        metas = [operand.layout.meta for operand in call.operands]
        fakes = [torch.empty_strided(m.shape, m.strides, dtype=m.dtype, device="cpu") for m in metas]
        args, kwargs = call.fill(fakes, numbers)
        return _description(call, call.signature.op(*args, **kwargs), args, kwargs)
