"""Rewrites the ops that torch-mlir and IREE would get wrong, or crash on, in a whole graph."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

aten = torch.ops.aten

# What a graph's checks can find, as the exception that PyTorch gives.
BAD_INDEX = IndexError, "index out of range"
ZERO_DIVISOR = RuntimeError, "ZeroDivisionError"
Fault = tuple[type[Exception], str]

_ALONG_DIM = (aten.index_select, aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce)
_ADVANCED = (aten.index, aten._unsafe_index, aten.index_put, aten._unsafe_index_put)
_DIVISIONS = (aten.div, aten.floor_divide, aten.remainder, aten.fmod)
_LOSE_NAN = (aten.maximum, aten.minimum, aten.clamp, aten.clamp_min, aten.clamp_max, aten.hardtanh)
_VIEWS = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
_SUMS = (aten.sum, aten.mean, aten.cumsum)
_WIDER = {torch.uint8: torch.int32, torch.int8: torch.int32, torch.float16: torch.float32}
_WIDER[torch.bfloat16] = torch.float32


def value_of(x: Any) -> Any:
    """The fake tensor or symbolic number that a node, a proxy or a structure of them stands for."""
    return fx.node.map_aggregate(x, _value)


def _value(x: Any) -> Any:
    node = x.node if isinstance(x, fx.Proxy) else x
    return node.meta.get("val") if isinstance(node, fx.Node) else node


class _Writer(fx.proxy.GraphAppendingTracer):
    """Adds the ops that are called on its proxies to the graph, with the metadata that the importer needs."""

    origin = ""

    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **named: Any) -> fx.Node:
        node = self.graph.create_node(kind, target, args, kwargs)
        node.meta |= {"val": target(*value_of(args), **value_of(kwargs)), "origin": self.origin}
        return node


def _cast(x: Any, dtype: torch.dtype) -> Any:
    return x if value_of(x).dtype == dtype else aten._to_copy.default(x, dtype=dtype)


def _is_tensor(x: Any) -> bool:
    return isinstance(x, fx.Proxy) and isinstance(value_of(x), torch.Tensor)


class _Repairs:
    def __init__(self) -> None:
        self.counts: dict[Fault, Any] = {}

    def _count(self, fault: Fault, bad: Any) -> None:
        count = aten.sum.default(_cast(bad, torch.float32))
        self.counts[fault] = aten.add.Tensor(self.counts[fault], count) if fault in self.counts else count

    def _in_range(self, index: Any, x: Any, dim: int, wrap: bool = False) -> Any:
        """IREE checks no index, and reads or writes wherever a bad one points."""
        size = value_of(x).shape[dim] if value_of(x).dim() else 1
        size = size if isinstance(size, int) else aten.sym_size.int(x, dim % value_of(x).dim())
        if wrap:
            index = aten.where.self(aten.lt.Scalar(index, 0), aten.add.Scalar(index, size), index)
        bad = aten.logical_or.default(aten.lt.Scalar(index, 0), aten.ge.Scalar(index, size))
        self._count(BAD_INDEX, bad)
        return aten.where.self(bad, aten.mul.Scalar(index, 0), index)

    def _guarded(self, packet: Any, args: list[Any], result: Any) -> list[Any] | None:
        """The arguments made safe, if the op needs that."""
        if packet is aten.embedding:
            return [args[0], self._in_range(args[1], args[0], 0), *args[2:]]
        if packet in _ALONG_DIM:
            return [*args[:2], self._in_range(args[2], args[0], args[1]), *args[3:]]
        if packet in _ADVANCED:
            indices, dim = [], 0
            for index in args[1]:
                is_mask = index is not None and value_of(index).dtype in (torch.bool, torch.uint8)
                indices.append(index if index is None or is_mask else self._in_range(index, args[0], dim, wrap=True))
                dim += value_of(index).dim() if is_mask else 1
            return [args[0], indices, *args[2:]]
        if packet in _DIVISIONS and not result.is_floating_point() and _is_tensor(args[1]):
            zero = aten.eq.Scalar(args[1], 0)
            self._count(ZERO_DIVISOR, zero)
            return [args[0], aten.add.Tensor(args[1], _cast(zero, value_of(args[1]).dtype))]
        return None

    def replacement(self, op: Any, args: list[Any], kwargs: dict[str, Any], result: Any) -> Any:
        """None if the op is right as it is."""
        packet, guarded = op.overloadpacket, self._guarded(op.overloadpacket, args, result)
        tensors = [x for x in args if _is_tensor(x)]
        # Small integers are taken as signed, and half precision is summed in half precision.
        narrow: Any = _WIDER if packet in _SUMS else (torch.uint8, torch.int8) if packet in (aten.max, aten.min) else ()
        narrow = (torch.uint8,) if torch.Tag.pointwise in op.tags and packet is not aten.clone else narrow
        if isinstance(result, torch.Tensor) and any(value_of(x).dtype in narrow for x in tensors):
            wide = [_widened(x, narrow) for x in guarded or args]
            named = kwargs | ({"dtype": _WIDER[kwargs["dtype"]]} if kwargs.get("dtype") in _WIDER else {})
            return _cast(op(*wide, **named), result.dtype)
        if guarded is not None:
            return op(*guarded, **kwargs)
        if op in _VIEWS and not all(isinstance(size, int) for size in result.shape):
            return _dynamic_view(args[0], args[1], result.shape)
        if packet in _LOSE_NAN and result.is_floating_point():
            floats = [_cast(x, result.dtype) for x in tensors if value_of(x).is_floating_point()]
            return functools.reduce(_passing_nan, floats, op(*args, **kwargs))
        if op is aten.pow.Tensor_Tensor and result.is_floating_point():
            return _power(*(_cast(x, result.dtype) for x in args))
        if packet in (aten.argmax, aten.argmin) and value_of(args[0]).is_floating_point():
            return _first_nan_or(op, *args, **kwargs)
        return None


def _widened(x: Any, narrow: Any) -> Any:
    return _cast(x, _WIDER[value_of(x).dtype]) if _is_tensor(x) and value_of(x).dtype in narrow else x


def _dynamic_view(x: Any, sizes: Sequence[Any], shape: Sequence[Any]) -> Any:
    """torch-mlir guesses how the dynamic sizes of a view pair up, and takes those left over to be 1. A flatten
    and an unflatten of the dimensions that change leave it nothing to guess."""
    old, new = ([str(size) for size in dims] for dims in (value_of(x).shape, shape))
    if old == new:
        return x
    first, last, most = 0, 0, min(len(old), len(new)) - 1
    while first < most and old[first] == new[first]:
        first += 1
    while first + last < most and old[-1 - last] == new[-1 - last]:
        last += 1
    if len(old) - last - first > 1:
        x = aten.flatten.using_ints(x, first, len(old) - last - 1)
    parts = [size if isinstance(size, int) else given for size, given in zip(shape, sizes)][first : len(new) - last]
    if len(parts) == 1:
        return x
    known = [size for size in parts if not (isinstance(size, int) and size == -1)]
    if len(known) < len(parts):
        rest = aten.sym_size.int(x, first) // functools.reduce(operator.mul, known)
        parts = [rest if isinstance(size, int) and size == -1 else size for size in parts]
    return aten.unflatten.int(x, first, parts)


def _passing_nan(result: Any, x: Any) -> Any:
    return aten.where.self(aten.ne.Tensor(x, x), x, result)


def _first_nan_or(op: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
    nan = _cast(aten.ne.Tensor(x, x), torch.float32)
    given = dict(zip(("dim", "keepdim"), args)) | kwargs
    dim, keep = given.get("dim"), given.get("keepdim", False)
    found = aten.gt.Scalar(aten.sum.dim_IntList(nan, None if dim is None else [dim], keep), 0)
    return aten.where.self(found, aten.argmax.default(nan, *args, **kwargs), op(x, *args, **kwargs))


def _power(base: Any, exponent: Any) -> Any:
    """IREE's power is exp(y log x), which is NaN for every base that is not positive."""
    size = aten.pow.Tensor_Tensor(aten.abs.default(base), exponent)
    half = aten.mul.Scalar(exponent, 0.5)
    signed = aten.where.self(aten.eq.Tensor(aten.floor.default(half), half), size, aten.neg.default(size))
    whole = aten.eq.Tensor(aten.floor.default(exponent), exponent)
    negative = aten.where.self(whole, signed, aten.full_like.default(size, float("nan")))
    power = aten.where.self(aten.lt.Scalar(base, 0), negative, size)
    return aten.where.self(aten.eq.Scalar(exponent, 0), aten.full_like.default(size, 1), power)


def repair(graph: fx.Graph) -> dict[Fault, fx.Node]:
    """Changes the graph in place. Gives, for each fault that it now checks, the node that counts bad elements."""
    writer, repairs = _Writer(graph), _Repairs()
    for node in list(graph.nodes):
        if node.op == "call_function" and hasattr(node.target, "overloadpacket"):
            args, kwargs = fx.map_arg((node.args, node.kwargs), writer.proxy)  # type: ignore[arg-type]
            writer.origin = str(node.target)
            with graph.inserting_before(node):
                replacement = repairs.replacement(node.target, list(args), dict(kwargs), value_of(node))
            if replacement is not None:
                node.replace_all_uses_with(replacement.node)
                graph.erase_node(node)
    return {fault: count.node for fault, count in repairs.counts.items()}
