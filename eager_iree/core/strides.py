"""Arithmetic on sizes and strides, in elements."""

import functools
from collections.abc import Sequence

Shape = tuple[int, ...]


def dense(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    """Strides without gaps; `order` lists the dimensions from slowest to fastest."""
    strides = [0] * len(shape)
    step = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def order_of(strides: Sequence[int]) -> list[int]:
    """The dimensions from slowest to fastest."""
    return sorted(range(len(strides)), key=lambda dim: -abs(strides[dim]))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie between the first and the last, inclusive."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


def significant(shape: Sequence[int], strides: Sequence[int]) -> Shape:
    """The strides, with zero for dimensions of size one, so that equal layouts compare equal."""
    return tuple([stride if size != 1 else 0 for size, stride in zip(shape, strides)])


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the layout covers its span exactly once."""
    return 0 in shape or significant(shape, strides) == significant(shape, dense(shape, order_of(strides)))


def pad(values: Sequence[int], rank: int, fill: int = 0) -> Shape:
    return (fill,) * (rank - len(values)) + tuple(values)


def broadcast(*shapes: Shape) -> Shape:
    result = max(shapes, key=len)
    for shape in shapes:
        if shape and shape != result:
            pairs = list(zip(result, pad(shape, len(result), 1)))
            if any(a != b and a != 1 and b != 1 for a, b in pairs):
                raise ValueError(f"shapes {shapes} do not broadcast")
            result = tuple(b if a == 1 else a for a, b in pairs)
    return result


@functools.lru_cache(maxsize=4096)
def restride(shape: Shape, layout: Shape, strides: Shape, view: tuple[Shape, Shape, int]) -> tuple[int, Shape] | None:
    """Carries a view over to other strides; every view op is a case of this.

    `view` is (shape, strides, offset) over a tensor of `shape` stored with the dense strides `layout`.
    The result is the offset and the strides that pick the same elements when the tensor is stored with
    `strides`, or None when no strides do.
    """
    radix: list[list[int]] = []
    for _, size, stride in sorted(zip(layout, shape, strides)):
        if size == 1:
            continue
        if radix and radix[-1][0] * radix[-1][1] == stride:
            radix[-1][0] *= size
        else:
            radix.append([size, stride])

    def digits(number: int) -> list[int]:
        sign, rest, found = (-1 if number < 0 else 1), abs(number), []
        for size, _ in radix[:-1]:
            rest, digit = divmod(rest, size)
            found.append(sign * digit)
        return found + [sign * rest]

    view_shape, view_strides, view_offset = view
    start = digits(view_offset)
    steps = [digits(stride) for stride in significant(view_shape, view_strides)]
    for place, (limit, _) in enumerate(radix):
        reach = [(size - 1) * step[place] for size, step in zip(view_shape, steps)]
        low = start[place] + sum(r for r in reach if r < 0)
        high = start[place] + sum(r for r in reach if r > 0)
        if low < 0 or high >= limit:
            return None

    def value(number: list[int]) -> int:
        return sum(digit * stride for digit, (_, stride) in zip(number, radix))

    return value(start), tuple(value(step) for step in steps)


def reshaped(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """The strides of a reshaped view, if there are any."""
    found = restride(shape, dense(shape), strides, (new_shape, dense(new_shape), 0))
    return None if found is None else found[1]


def collapse(dims: Sequence[int], shape: Shape, accesses: Sequence[Shape]) -> list[list[int]]:
    """Groups neighbours in `dims` that every access steps through as one dimension."""
    groups: list[list[int]] = []
    for dim in dims:
        if shape[dim] == 1:
            continue
        if groups and all(strides[groups[-1][-1]] == strides[dim] * shape[dim] for strides in accesses):
            groups[-1].append(dim)
        else:
            groups.append([dim])
    return groups
