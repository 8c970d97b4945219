"""Asks PyTorch whether a call is valid, and what shapes, strides and dtypes its results have.

Meta kernels accept many invalid calls and get some strides wrong, so the CPU kernel itself is asked, with blank
stand-ins for the operands. They are those of a miniature of the call, and its answer is remembered, since many
shapes share one. A call that is small, has no miniature, or whose operands may overlap is asked at its real size.

If PyTorch objects, the call is repeated on copies of the real operands for the true verdict.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..compat import torch as internals
from ..core import strides as st
from ..core.spec import Number
from ..core.storage import Meta, meta_of
from ..ops.registry import bind
from .call import Call, substitute
from .miniature import Miniature, Unfaithful, resized
from .numbers import number_class
from .shrinking import shrinker

# A call with no more elements than this is asked at its real size, unless its rule is for any size.
SMALL = 1 << 13

_MAX_ANSWERS = 4096
_LAZY_BYTES = 1 << 20
_REJECTIONS = (RuntimeError, IndexError, ValueError, TypeError, AssertionError, ZeroDivisionError, OverflowError)


class Description(NamedTuple):
    """`results` has the shape of the op's return value, with a Meta for each tensor. `targets` are the
    arguments that take its results, after any resizing."""

    results: Any
    targets: list[Meta]


_answers: dict[Hashable, Description] = {}


def describe(call: Call, numbers: Sequence[Number], rehearse: Callable[[], tuple[Any, tuple, dict]]) -> Description:
    with contextlib.suppress(*_REJECTIONS):
        with contextlib.suppress(Unfaithful):
            return _from_miniature(call, numbers)
        return at_real_size(call, numbers)
    return _description(call, *rehearse())


def at_real_size(call: Call, numbers: Sequence[Number]) -> Description:
    return _probe(call, lambda value: call.fill(_real_size(call, value), numbers))


def _description(call: Call, results: Any, args: Any, kwargs: dict[str, Any]) -> Description:
    metas = substitute(results, lambda value: meta_of(value) if isinstance(value, torch.Tensor) else value)
    return Description(metas, [meta_of(x) for x in call.signature.arguments(call.signature.targets, args, kwargs)])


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


def _blank(call: Call, count: int, dtype: torch.dtype, value: int) -> torch.Tensor:
    if value or count * dtype.itemsize < _LAZY_BYTES or call.signature.outs:
        return torch.full((count,), value, dtype=dtype, device="cpu")
    # These zeros take no memory until they are written. They cannot be resized, as `out=` tensors are.
    try:
        return torch.from_numpy(np.zeros(count * dtype.itemsize, np.uint8)).view(dtype)
    except MemoryError as error:
        raise RuntimeError(str(error)) from None


def _real_size(call: Call, value: int) -> list[torch.Tensor]:
    tensors = []
    storages: dict[int, tuple[int, torch.Tensor]] = {}
    for layout, base, delta in call.operands:
        if base not in storages:
            group = [other for other in call.operands if other.base == base]
            low = min(other.delta for other in group)
            nbytes = max((o.delta - low) * o.layout.dtype.itemsize + o.layout.nbytes for o in group)
            count = -(-nbytes // layout.dtype.itemsize)
            storages[base] = low, _blank(call, count, layout.dtype, value)
        low, flat = storages[base]
        tensor = torch.empty(0, dtype=layout.dtype, device="cpu")
        tensors.append(tensor.set_(flat.untyped_storage(), delta - low, layout.shape, layout.strides))
    return tensors


def _probe(call: Call, arguments: Callable[[int], tuple[tuple, dict[str, Any]]]) -> Description:
    """`arguments` makes them with stand-ins that are full of one value."""

    def attempt(value: int) -> Description:
        args, kwargs = arguments(value)
        return _description(call, call.signature.op(*args, **kwargs), args, kwargs)

    # Zeros are valid indices, and ones are valid divisors.
    with internals.unobserved():
        try:
            return attempt(0)
        except _REJECTIONS:
            return attempt(1)


def _frozen(value: Any) -> Hashable:
    kind = type(value)
    if kind is list or kind is tuple:
        return tuple([_frozen(item) for item in value])
    return repr(value) if kind is float or kind is bool or kind is complex else value


def _ask(miniature: Miniature, operands: list[Meta], numbers: Sequence[Number]) -> Description:
    call = miniature.call

    def arguments(value: int) -> tuple[tuple, dict[str, Any]]:
        blanks = [_blank(call, st.span(*meta[:2]), meta.dtype, value).as_strided(*meta[:2]) for meta in operands]
        return dataclasses.replace(call, args=(), kwargs=miniature.arguments).fill(blanks, numbers)

    settings = *miniature.arguments, *map(_frozen, miniature.arguments.values())
    key = call.signature.op, call.ambient, *operands, *settings, *map(number_class, numbers)
    found = _answers.get(key)
    if found is None:
        found = _probe(call, arguments)
        if len(_answers) >= _MAX_ANSWERS:
            _answers.clear()
        _answers[key] = found
    return found


def _shrunk(call: Call, numbers: Sequence[Number]) -> Miniature:
    assert call.rule is not None
    shrink = shrinker(call)
    if shrink is None or may_overlap(call):
        raise Unfaithful
    miniature = Miniature(call)
    try:
        shrink(miniature)
    except _REJECTIONS:  # The arguments are not what the op usually takes. PyTorch will say if they are wrong.
        raise Unfaithful from None
    if call.rule.shape is not None:
        args, kwargs = call.fill([operand.layout.meta for operand in call.operands], numbers)
        positional, named = bind(call.signature.op, call.signature.form, args, kwargs)
        miniature.shape = call.rule.shape(*positional, **named)
    if not call.rule.any_size and sum(math.prod(x.layout.shape) for x in call.operands) + miniature.growth() <= SMALL:
        raise Unfaithful
    return miniature


def _restored(miniature: Miniature, operands: list[Meta], number: int, meta: Any) -> Any:
    if type(meta) is not Meta:
        return meta
    real = miniature.restore(number, meta, operands)
    if max(math.prod(real.shape), st.span(real.shape, real.strides)) * real.dtype.itemsize >= 1 << 63:
        raise OverflowError  # PyTorch says so before it allocates.
    return real


def _into_outs(miniature: Miniature, operands: list[Meta], numbers: Sequence[Number]) -> list[Meta]:
    """The `out=` tensors after the call. They start empty, since PyTorch warns when it resizes others."""
    call = miniature.call
    slots = call.slots(call.signature.outs)
    for slot in slots:
        operands[slot] = Meta((0,), (1,), operands[slot].dtype)
    grown = _ask(miniature, operands, numbers).targets
    targets = [_restored(miniature, operands, *result) for result in enumerate(grown)]
    fitting = []
    for number, slot in enumerate(slots):
        given = call.operands[slot].layout.meta
        if given.shape == targets[number].shape:
            operands[slot], targets[number] = resized(given, grown[number].shape), given
            fitting.append(number)
        elif 0 not in given.shape:
            raise Unfaithful  # The warning should give the real sizes.
    if fitting and miniature.takes_outs:
        # Some kernels refuse certain strides, and some replace them.
        again = _ask(miniature, operands, numbers).targets
        for number in fitting:
            if again[number] != operands[slots[number]]:
                targets[number] = _restored(miniature, operands, number, again[number])
    return targets


def _from_miniature(call: Call, numbers: Sequence[Number]) -> Description:
    miniature, signature = _shrunk(call, numbers), call.signature
    operands = miniature.operands()
    if signature.outs:
        targets = _into_outs(miniature, operands, numbers)
        return Description(
            targets[0] if signature.returns == 1 else tuple(targets) if signature.returns else None, targets
        )
    results = _ask(miniature, operands, numbers).results
    if signature.targets:
        targets = [call.operands[slot].layout.meta for slot in call.slots(signature.targets)]
        return Description(targets[0] if signature.returns else None, targets)
    if type(results) is tuple or type(results) is list:
        return Description(
            type(results)([_restored(miniature, operands, *result) for result in enumerate(results)]), []
        )
    return Description(_restored(miniature, operands, 0, results), [])
