"""Rules that only move or add up elements. They run on the real parts, and again on the imaginary ones."""

from collections.abc import Callable
from typing import Any

from ...graph.expr import Expr, lift
from ...graph.pairs import Complex
from .. import context
from ..registry import Unsupported, aten, for_complex
from .arithmetic import scaled


def by_parts(*data: int) -> Callable[..., Complex]:
    """The arguments at the positions `data` hold elements: tensors, lists of them, or numbers."""

    def run(*args: Any, **kwargs: Any) -> Complex:
        dtype = context.result().dtype
        if not dtype.is_complex:
            raise Unsupported("it has no rule that makes reals of complex numbers")

        def part(x: Any, name: str) -> Any:
            if type(x) is list:
                return [part(item, name) for item in x]
            return getattr(Complex.of(x, dtype.to_real()), name) if isinstance(x, Expr | Complex) else _number(x, name)

        def one(name: str) -> Expr:
            with context.of_part(name):
                given = [part(x, name) if number in data else x for number, x in enumerate(args)]
                return context.real_rule()(*given, **kwargs).to(dtype.to_real())

        real, imag = one("real"), one("imag")
        return Complex(real, imag)

    return run


def _number(x: Any, name: str) -> Any:
    return getattr(x, name) if type(x) is complex else x if name == "real" else 0


_PADS = [f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)]
_DATA = {
    (0,): """
        cat stack flip roll repeat tril triu im2col col2im unfold_backward pixel_shuffle pixel_unshuffle channel_shuffle
        native_channel_shuffle index _unsafe_index index_select take gather embedding embedding_dense_backward
        sum mean cumsum trace nan_to_num
    """
    + " ".join(_PADS),
    (0, 1): " ".join(f"{name}_backward" for name in _PADS),
    (0, 2): """
        constant_pad_nd masked_fill masked_scatter put index_put _unsafe_index_put _index_put_impl index_put_
        _index_put_impl_
    """,
    (0, 3): "scatter_add index_copy index_fill",
}
for _data, _names in _DATA.items():
    for_complex(*(getattr(aten, name) for name in _names.split()))(by_parts(*_data))


@for_complex(aten.scatter)
def scatter(*args: Any, reduce: str | None = None) -> Complex:
    if reduce not in (None, "add"):
        raise Unsupported("it has no rule that scatters products of complex numbers")
    return by_parts(0, 3)(*args, reduce=reduce)


@for_complex(aten.index_add)
def index_add(x: Complex, dim: int, index: Expr, source: Complex, alpha: Any) -> Complex:
    return by_parts(0, 3)(x, dim, index, scaled(source, alpha), alpha=1)


for_complex(aten.clone, aten._to_copy, aten.lift_fresh_copy)(lambda x, **_: x)
for_complex(aten.empty, aten.empty_like, aten.new_empty)(lambda *_, **__: None)
for_complex(aten.empty_strided, aten.new_empty_strided, aten.empty_permuted)(lambda *_, **__: None)


def _filled(value: Any) -> Any:
    """Only a complex number with no imaginary part is taken for a real tensor."""
    dtype = context.result().dtype
    if dtype.is_complex:
        return Complex.of(value, dtype.to_real())
    return lift(value.real if type(value) is complex else value, dtype) if not isinstance(value, Complex) else value


for_complex(aten.copy, aten.copy_)(lambda target, source, *_: source)
for_complex(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero)(lambda *_, **__: _filled(0))
for_complex(aten.ones, aten.ones_like, aten.new_ones)(lambda *_, **__: _filled(1))
for_complex(aten.full, aten.full_like, aten.new_full, aten.fill, aten.scalar_tensor)(lambda *x, **_: _filled(x[-1]))
for_complex(aten.eye)(lambda *_, **__: context.real_rule()())
