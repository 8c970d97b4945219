"""Arithmetic on sizes and strides, in elements."""

import functools
import operator
from collections.abc import Sequence

Shape = tuple[int, ...]


def dense(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    """Strides without gaps; `order` lists the dimensions from slowest to fastest."""
    strides = [0] * len(shape)
    step = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step *= shape[dim] or 1
    return tuple(strides)


def order_of(strides: Sequence[int]) -> list[int]:
    """The dimensions from slowest to fastest."""
    return sorted(range(len(strides)), key=lambda dim: -abs(strides[dim]))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie between the first and the last, inclusive."""
    if 0 in shape:
        return 0
    return 1 + sum(map(operator.mul, shape, strides)) - sum(strides)


def significant(shape: Sequence[int], strides: Sequence[int]) -> Shape:
    """The strides, with zero for dimensions of size one, so that equal layouts compare equal."""
    return tuple([stride if size != 1 else 0 for size, stride in zip(shape, strides)])


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the layout covers its span exactly once."""
    return 0 in shape or significant(shape, strides) == significant(shape, dense(shape, order_of(strides)))


def pad(values: Sequence[int], rank: int, fill: int = 0) -> Shape:
    return tuple(values) if len(values) == rank else (fill,) * (rank - len(values)) + tuple(values)


def broadcast(*shapes: Shape) -> Shape:
    result: Shape = ()
    for shape in shapes:
        if shape and shape != result:
            result = _broadcast_pair(result, shape) if result else shape
    return result


@functools.lru_cache(maxsize=256)
def _broadcast_pair(first: Shape, second: Shape) -> Shape:
    rank = max(len(first), len(second))
    result = list(pad(first, rank, 1))
    for dim, size in enumerate(second, rank - len(second)):
        if result[dim] == 1:
            result[dim] = size
        elif size != 1 and size != result[dim]:
            raise ValueError(f"shapes {first} and {second} do not broadcast")
    return tuple(result)


@functools.lru_cache(maxsize=4096)
def restride(shape: Shape, layout: Shape, strides: Shape, view: tuple[Shape, Shape, int]) -> tuple[int, Shape] | None:
    """Carries a view over to other strides; every view op is a case of this.

    `view` is (shape, strides, offset) over a tensor of `shape` stored with the dense strides `layout`.
    The result is the offset and the strides that pick the same elements when the tensor is stored with
    `strides`, or None when no strides do.
    """
    view_shape, view_strides, view_offset = view
    view_strides = significant(view_shape, view_strides)
    radix: list[list[int]] = []
    for _, size, stride in sorted(zip(layout, shape, strides)):
        if size == 1:
            continue
        if radix and radix[-1][0] * radix[-1][1] == stride:
            radix[-1][0] *= size
        else:
            radix.append([size, stride])
    # The offset and the strides are written in the mixed radix of the tensor's runs, a digit at a time. The view
    # carries over if no digit of any element's index overflows into the next.
    rests, results = [view_offset, *view_strides], [0] * (len(view_strides) + 1)
    for place, (limit, stride) in enumerate(radix, 1):
        low = high = 0
        for i, rest in enumerate(rests):
            if not rest:
                continue
            digit = rest
            if place < len(radix):
                digit = rest % (limit if rest > 0 else -limit)
                rests[i] = (rest - digit) // limit
            results[i] += digit * stride
            if i == 0:
                low = high = digit
            elif (reach := (view_shape[i - 1] - 1) * digit) < 0:
                low += reach
            else:
                high += reach
        if low < 0 or high >= limit:
            return None
    return results[0], tuple(results[1:])


def reshaped(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """The strides of a reshaped view, if there are any."""
    found = restride(shape, dense(shape), strides, (new_shape, dense(new_shape), 0))
    return None if found is None else found[1]


def collapse(dims: Sequence[int], shape: Shape, accesses: Sequence[Shape]) -> list[list[int]]:
    """Groups neighbours in `dims` that every access steps through as one dimension."""
    groups: list[list[int]] = []
    last = None
    for dim in dims:
        size = shape[dim]
        if size == 1:
            continue
        if last is not None and all([strides[last] == strides[dim] * size for strides in accesses]):
            groups[-1].append(dim)
        else:
            groups.append([dim])
        last = dim
    return groups
