"""How the ops that care about their sizes are shrunk to miniatures.

Each function names the directions in which a valid call stays valid as it grows: one more stride of a convolution's
input, say, gives one more output. It states none of PyTorch's checks. An op without an entry is asked at its real size.
"""

import functools
import math
from collections.abc import Callable, Sequence

import torch

from ..compat import torch as internals
from ..core import strides as st
from .call import Call
from .miniature import Miniature, Place, Unfaithful

Shrink = Callable[..., None]

_table: dict[str, Callable[[Miniature], None]] = {}


def shrinker(call: Call) -> Callable[[Miniature], None] | None:
    assert call.rule is not None
    found = _table.get(internals.base_name(call.signature.form))
    return found or (Miniature.rename if call.rule.any_size else None)


def _shrinks(names: str, ranks: Sequence[int] = ()) -> Callable[[Shrink], Shrink]:
    """Registers for these ops and their gradients. With `ranks`, `{}` in a name is a rank, which is passed on."""

    def register(function: Shrink) -> Shrink:
        for name in names.split():
            for rank in ranks or [0]:
                shrink = functools.partial(function, rank=rank) if ranks else function
                _table[name.format(rank)] = _table[f"{name.format(rank)}_backward"] = shrink
        return function

    return register


def _each(m: Miniature, name: str, rank: int) -> list[int]:
    """Spells out a setting that may be given once for all dimensions."""
    if len(m[name]) == 1:
        m[name] = list(m[name]) * rank
    return m[name]


def _cut_dimensions(m: Miniature, names: str, dims: Sequence[int], loose: bool = False) -> None:
    for dim in dims:
        m.cut(Place(names, dim), loose=loose)


def _cut_leading(m: Miniature, rank: int, names: str = "self grad_output indices 0 1") -> None:
    """The batch and the channels, which come before the last `rank` dimensions."""
    _cut_dimensions(m, names, range(-len(m["self"]), -rank))


def _sides(m: Miniature) -> tuple[str, str]:
    """The tensors that have the input's size, and those that have the output's."""
    return ("self 0", "grad_output indices") if "grad_output" in m else ("self", "0 1")


@_shrinks("cat")
def _cat(m: Miniature) -> None:
    dim = m["dim"]
    for slot in m["tensors"]:
        shape = list(m.shapes[slot.index])
        if len(shape) > 1 or dim in (0, -1):
            shape[dim] = min(shape[dim], 2)
        m.shapes[slot.index] = tuple(shape)
    m.rename()


@_shrinks("tril triu")
def _triangular(m: Miniature) -> None:
    m.takes_outs = False  # PyTorch writes past the end of an `out=` whose batch dimensions are permuted.
    m.rename()


@_shrinks("var std var_mean std_mean")
def _variance(m: Miniature) -> None:
    if (m["correction"] or 0) > 1:
        raise Unfaithful  # It would warn that too few elements are left.
    m.rename()


@_shrinks("_scaled_dot_product_flash_attention_for_cpu")
def _attention(m: Miniature) -> None:
    """The heads stay, since the kernel counts on the keys' dividing the queries'."""
    queries, keys = ("query out grad_out 0", "key value 1 2") if "grad_out" in m else ("query 0", "key value")
    totals = "logsumexp" if "grad_out" in m else "1"
    m.cut(Place(f"{queries} {keys} {totals}"), Place("attn_mask", -4), loose=True)
    m.cut(Place(f"{queries} {totals}", 2), Place("attn_mask", -2), loose=True)
    m.cut(Place(keys, 2), Place("attn_mask", -1), loose=True)
    m.cut(Place(f"{queries} {keys}", 3))


@_shrinks("_native_multi_head_attention _transformer_encoder_layer_fwd")
def _transformer(m: Miniature) -> None:
    tokens, mask = "src query key value 0", m["mask"] or ()
    pads_keys = len(mask) == 2 and m["mask_type"] == 1
    m.cut(Place(f"{tokens} 1"), Place("mask" if pads_keys or len(mask) == 4 else ""), loose=True)
    rows = Place("1" if pads_keys else "1 mask", -2)
    m.cut(Place(tokens, 1), rows, Place("1 mask", -1), loose=True)


def _convolution_backend(m: Miniature) -> object:
    settings = [m[name] for name in ("stride", "padding", "dilation", "transposed", "output_padding", "groups")]
    dtypes = [m.call.operands[slot].layout.dtype for slot in m.call.slots(("input", "weight"))]
    return internals.convolution_backend(m["input"], m["weight"], dtypes, *settings)


def _cut_convolution(m: Miniature, keep: int) -> None:
    rank, groups = len(m["input"]) - 2, m["groups"]
    x, weight, bias, y = (
        ("input 0", "weight 1", "2", "grad_output") if "grad_output" in m else ("input", "weight", "", "0")
    )
    m.cut(Place(f"{x} {y}", keep=min(keep, 14)))
    by_input, by_output = Place(weight, 1), Place(weight, 0, groups)
    if m["transposed"]:
        by_input, by_output = by_output, by_input
    m.cut(Place(x, 1, groups, keep * groups), by_input)
    m.cut(Place(y, 1, groups), Place(f"bias bias_sizes {bias}", 0, groups), by_output)
    for i, stride, padding, dilation in zip(range(rank), m["stride"], m["padding"], m["dilation"]):
        dim, taps = i + 2, m["weight"][i + 2]
        if m["transposed"]:
            m.cut(Place(x, dim, keep=keep + 2 * padding), Place(y, dim, stride))
            least = 2 * padding + m["output_padding"][i]
            m.cut(Place("stride", i, keep=least), Place(y, dim, m["input"][dim] - 1))
            m.cut(Place("dilation", i, keep=least), Place(y, dim, taps - 1))
        else:
            extent = dilation * (taps - 1)
            m.cut(Place(x, dim, stride, keep + extent), Place(y, dim))
            m.cut(Place("padding", i, stride, extent), Place(y, dim, 2))


@_shrinks("convolution")
def _convolution(m: Miniature) -> None:
    """PyTorch picks among several kernels by size, and their checks and layouts differ. The pick must not change."""
    for name in ("stride", "padding", "dilation", "output_padding"):
        _each(m, name, len(m["input"]) - 2)
    backend = _convolution_backend(m)
    for keep in (0, 14, 28, 64, 256, 1024, 8192):
        trial = Miniature(m.call)
        trial.arguments = dict(m.arguments)
        _cut_convolution(trial, keep)
        if _convolution_backend(trial) == backend:
            return _cut_convolution(m, keep)
    raise Unfaithful


@_shrinks("max_pool{}d_with_indices avg_pool{}d", (2, 3))
def _pool(m: Miniature, rank: int) -> None:
    _cut_leading(m, rank)
    x, y = _sides(m)
    kernel = _each(m, "kernel_size", rank)
    strides, dilations = _each(m, "stride", rank) or kernel, _each(m, "dilation", rank) if m["dilation"] else [1] * rank
    for dim in range(-rank, 0):
        m.cut(Place(x, dim, strides[dim], dilations[dim] * kernel[dim]), Place(y, dim))


@_shrinks("_adaptive_avg_pool{}d adaptive_avg_pool{}d adaptive_max_pool{}d", (2, 3))
def _adaptive_pool(m: Miniature, rank: int) -> None:
    _cut_leading(m, rank)
    x, y = _sides(m)
    _cut_dimensions(m, x, range(-rank, 0))
    _cut_dimensions(m, f"{y} output_size", range(-rank, 0))


@_shrinks("fractional_max_pool{}d", (2, 3))
def _fractional_pool(m: Miniature, rank: int) -> None:
    x, y = _sides(m)
    for dim in range(-len(m["self"]), -rank):
        m.cut(Place(f"{x} {y}", dim), Place("random_samples", dim + rank - 1))
    for dim in range(-rank, 0):
        m.cut(Place(f"{x} {y} output_size", dim))
        m.cut(Place(x, dim, keep=m["output_size"][dim] + m["kernel_size"][dim]))


@_shrinks("max_unpool{}d", (2, 3))
def _unpool(m: Miniature, rank: int) -> None:
    _cut_leading(m, rank)
    _cut_dimensions(m, "self indices", range(-rank, 0))
    _cut_dimensions(m, "output_size 0", range(-rank, 0))


@_shrinks("upsample_nearest{}d _upsample_nearest_exact{}d", (1, 2, 3))
@_shrinks("upsample_linear{}d", (1,))
@_shrinks("upsample_bilinear{}d upsample_bicubic{}d _upsample_bilinear{}d_aa _upsample_bicubic{}d_aa", (2,))
@_shrinks("_upsample_lanczos{}d_aa", (2,))
@_shrinks("upsample_trilinear{}d", (3,))
def _upsample(m: Miniature, rank: int) -> None:
    x, y = ("input_size 0", "grad_output") if "grad_output" in m else ("self", "0")
    _cut_dimensions(m, f"{x} {y}", (0, 1))
    for dim in range(-rank, 0):
        # Sizes that differ must go on differing, since a resize to the same size is a copy, which takes any dtype.
        m.cut(Place(f"{x} {y} output_size", dim))
        m.cut(Place(x, dim, keep=1))
        m.cut(Place(f"{y} output_size", dim, keep=1))
    for name in [name for name in m.arguments if name.startswith("scales")]:
        m[name] = None  # They only place the samples, and would place them outside the miniature.


def _cut_padded(m: Miniature, name: str, reflects: bool) -> None:
    x, y = _sides(m)
    rank = len(m[name]) // 2
    _cut_leading(m, rank)
    for i in range(rank):
        dim, pair = -1 - i, slice(2 * i, 2 * i + 2)
        for side in (2 * i, 2 * i + 1) if not reflects else ():
            m.cut(Place(name, side, keep=max(0, -min(m[name][pair]))), Place(y, dim))
        m.cut(Place(x, dim, keep=sum(map(abs, m[name][pair]))), Place(y, dim))


_shrinks("constant_pad_nd")(lambda m: _cut_padded(m, "pad", reflects=False))
_shrinks("replication_pad{}d", (1, 2, 3))(lambda m, rank: _cut_padded(m, "padding", reflects=False))
_shrinks("reflection_pad{}d", (1, 2, 3))(lambda m, rank: _cut_padded(m, "padding", reflects=True))


def _cut_patches(m: Miniature, image: str, columns: str, sides: str) -> None:
    """Between an image, whose height and width end `sides`, and its patches as columns."""
    kernel, strides = m["kernel_size"], m["stride"]
    extents = [dilation * (taps - 1) for dilation, taps in zip(m["dilation"], kernel)]
    if len(m["self"]) == (4 if image == "self" else 3):
        m.cut(Place(f"{image} {columns}"))
    m.cut(Place(image, -3), Place(columns, -2, math.prod(kernel)))
    for dim, other in ((-2, -1), (-1, -2)):
        across = (m[sides][other] + 2 * m["padding"][other] - extents[other] - 1) // strides[other] + 1
        m.cut(Place(f"{image} output_size", dim, strides[dim], extents[dim]), Place(columns, -1, across))
        m.cut(Place("padding", dim, strides[dim], extents[dim]), Place(columns, -1, 2 * across))


_shrinks("im2col")(lambda m: _cut_patches(m, "self", "0", "self"))
_shrinks("col2im")(lambda m: _cut_patches(m, "0", "self", "output_size"))


@_shrinks("unfold_backward")
def _unfold_backward(m: Miniature) -> None:
    rank = len(m["input_sizes"])
    for dim in range(rank):
        step, keep = (m["step"], m["size"]) if dim == m["dim"] % rank else (1, 0)
        m.cut(Place("input_sizes 0", dim, step, keep), Place("grad_in", dim))


def _cut_pixels(m: Miniature, deep: str, wide: str, factor: int) -> None:
    _cut_leading(m, 3)
    m.cut(Place(deep, -3, factor * factor), Place(wide, -3))
    for dim in (-2, -1):
        m.cut(Place(deep, dim), Place(wide, dim, factor))


_shrinks("pixel_shuffle")(lambda m: _cut_pixels(m, "self", "0", m["upscale_factor"]))
_shrinks("pixel_unshuffle")(lambda m: _cut_pixels(m, "0", "self", m["downscale_factor"]))


@_shrinks("channel_shuffle native_channel_shuffle")
def _channel_shuffle(m: Miniature) -> None:
    for dim in range(len(m["self"])):
        m.cut(Place("self 0", dim, m["groups"] if dim == 1 else 1))


@_shrinks("native_group_norm")
def _group_norm(m: Miniature) -> None:
    backward, images = "grad_out" in m, "input grad_out 0"
    m.cut(Place(f"{images} N {'mean rstd' if backward else '1 2'}"))
    m.cut(Place(images, 1, m["group"]), Place(f"C weight bias {'1 2' if backward else ''}", 0, m["group"]))
    if m["HxW"] != math.prod(m["input"][2:]):
        raise Unfaithful
    _cut_dimensions(m, images, range(2, len(m["input"])))
    m["HxW"] = math.prod(m["input"][2:])


@_shrinks("grid_sampler_{}d", (2, 3))
@_shrinks("_grid_sampler_{}d_cpu_fallback", (2,))
def _grid_sampler(m: Miniature, rank: int) -> None:
    x, grid, y = ("input 0", "grid 1", "grad_output") if "grad_output" in m else ("input", "grid", "0")
    m.cut(Place(f"{x} {grid} {y}"))
    m.cut(Place(f"{x} {y}", 1))
    for dim in range(2, rank + 2):
        m.cut(Place(x, dim))
        m.cut(Place(grid, dim - 1), Place(y, dim))


@_shrinks("affine_grid_generator")
def _affine_grid(m: Miniature) -> None:
    m.cut(Place("theta size 0"))
    for dim in range(2, len(m["size"])):
        m.cut(Place("size", dim), Place("0", dim - 1))


@_shrinks("glu")
def _glu(m: Miniature) -> None:
    (x, y), rank = _sides(m), len(m["self"])
    for dim in range(rank):
        m.cut(Place(x, dim, 2 if dim == m["dim"] % rank else 1), Place(y, dim))


@_shrinks("linalg_cross")
def _cross(m: Miniature) -> None:
    rank = len(m["self"])
    _cut_dimensions(m, "self other 0", [dim for dim in range(rank) if dim != m["dim"] % rank], loose=True)


@_shrinks("narrow_copy")
def _narrow(m: Miniature) -> None:
    rank = len(m["self"])
    along = m["dim"] % rank
    _cut_dimensions(m, "self 0", [dim for dim in range(rank) if dim != along])
    if m["start"] >= 0:
        m.cut(Place("self start", along))
        m.cut(Place("self length 0", along))
        m.cut(Place("self", along, keep=m["start"] + m["length"]))


@_shrinks("put")
def _put(m: Miniature) -> None:
    _cut_dimensions(m, "self 0", range(len(m["self"])))
    if m["index"] == m["source"]:
        _cut_dimensions(m, "index source", range(len(m["index"])))


@_shrinks("embedding_renorm embedding_renorm_")
def _renorm(m: Miniature) -> None:
    _cut_dimensions(m, "self 0", range(len(m["self"])))
    _cut_dimensions(m, "indices", range(len(m["indices"])))


@_shrinks("_embedding_bag _embedding_bag_forward_only")
def _bags(m: Miniature) -> None:
    if "grad" in m:
        indices, bags, rows = "offset2bag", "grad bag_size maximum_indices", "num_weights 0"
    else:
        indices, bags, rows = "1", "0 2 3", "weight"
    m.cut(Place(rows))
    m.cut(Place("weight grad maximum_indices 0 3", 1), loose=True)
    m.cut(Place(f"indices per_sample_weights {indices}"), loose=True)
    m.cut(Place("offsets", keep=1), Place(bags), loose=True)


@_shrinks("_embedding_bag_per_sample_weights_backward")
def _bag_weights(m: Miniature) -> None:
    m.cut(Place("grad weight", 1))
    m.cut(Place("indices offset2bag 0"), loose=True)


@_shrinks("_cdist_forward _cdist_backward")
def _cdist(m: Miniature) -> None:
    """Above 25 points it goes by matrix products, which take other dtypes."""
    first, distances = ("x1 0", "grad cdist") if "grad" in m else ("x1", "0")
    rank = max(len(m["x1"]), len(m["x2"]))
    _cut_dimensions(m, f"{first} x2 {distances}", range(-rank, -2), loose=True)
    m.cut(Place(f"{first} {distances}", -2, keep=25))
    m.cut(Place("x2", -2, keep=25), Place(distances, -1))
    m.cut(Place(f"{first} x2", -1))


@_shrinks("_pdist_forward _pdist_backward")
def _pdist(m: Miniature) -> None:
    points, pairs = ("self 0", "grad pdist") if "grad" in m else ("self", "0")
    m.cut(Place(points, 1))
    count = m["self"][0]
    if count > 3 and all(m[name] == (math.comb(count, 2),) for name in ("grad", "pdist") if name in m):
        for names, amount in ((points, count - 3), (pairs, math.comb(count, 2) - 3)):
            for name in names.split():
                m.subtract(name, 0, amount)


@_shrinks("_trilinear")
def _trilinear(m: Miniature) -> None:
    rank = len(m["i1"]) + len(m["expand1"])
    lacking = {"i1": m["expand1"], "i2": m["expand2"], "i3": m["expand3"], "0": m["sumdim"]}
    dims = {
        name: [dim for dim in range(rank) if dim not in gone and dim - rank not in gone]
        for name, gone in lacking.items()
    }
    for dim in range(rank):
        m.cut(*(Place(name, own.index(dim)) for name, own in dims.items() if dim in own))


@_shrinks("histc histogram")
def _histogram(m: Miniature) -> None:
    _cut_dimensions(m, "self weight", range(len(m["self"])))
    m.cut(Place("bins 0 1", keep=1))


@_shrinks("_histogramdd_bin_edges _histogramdd_from_bin_cts _histogramdd_from_bin_tensors")
def _points(m: Miniature) -> None:
    _cut_dimensions(m, "self weight", range(len(m["self"]) - 1))


@_shrinks("linspace logspace")
def _spaced(m: Miniature) -> None:
    m.cut(Place("steps 0"))


@_shrinks("eye")
def _eye(m: Miniature) -> None:
    m.cut(Place("n 0"), Place("" if "m" in m else "0", 1))
    m.cut(Place("m"), Place("0", 1))


@_shrinks("arange")
def _arange(m: Miniature) -> None:
    start, end, step = m["start"] or 0, m["end"], 1 if m["step"] is None else m["step"]
    outs = [m.call.operands[slot].layout.dtype for slot in m.call.slots(m.call.signature.outs)]
    dtype, whole = m["dtype"] or next(iter(outs), None), all(type(x) is int for x in (start, end, step))
    if dtype is torch.int64 and not whole:
        raise Unfaithful  # The bounds are rounded first.
    exact = whole and dtype in (None, torch.int64)
    count = -((start - end) // step) if exact else math.ceil((float(end) - float(start)) / step)
    if count > 3 and abs(start) + abs(end) < 1 << 53:
        m["end"], m.shape = type(end)(start + 3 * step) if whole else float(start + 3 * step), (count,)


@_shrinks("tril_indices triu_indices")
def _triangle(m: Miniature) -> None:
    rows, columns, offset = m["row"], m["col"], m["offset"]

    def staircase(height: int) -> int:
        """The elements in rows of one, two, three and so on, each cut off at the last column."""
        slope = max(0, min(height, columns))
        return slope * (slope + 1) // 2 + max(0, height - slope) * columns

    def up_to(diagonal: int) -> int:
        return staircase(rows + diagonal) - staircase(diagonal)

    lower = internals.base_name(m.call.signature.op) == "tril_indices"
    m.shape = 2, up_to(offset) if lower else rows * columns - up_to(offset - 1)
    m["row"], m["col"], m["offset"], m.strides = min(rows, 2), min(columns, 2), 0, st.dense(m.shape)


@_shrinks("_fft_c2r")
def _hermitian(m: Miniature) -> None:
    for dim in range(len(m["self"])):
        m.cut(Place("self", dim), *([Place("last_dim_size", step=2)] if dim == m["dim"][-1] else []))


@_shrinks("linalg_cholesky_ex linalg_lu_factor_ex linalg_inv_ex _linalg_solve_ex")
def _factorisation(m: Miniature) -> None:
    m["check_errors"] = False  # A blank matrix is singular.
    m.rename()


@_shrinks("empty_permuted")
def _permuted(m: Miniature) -> None:
    m.rename()


@_shrinks("empty_strided new_empty_strided")
def _strided(m: Miniature) -> None:
    if m.call.signature.outs or min(m["stride"], default=0) < 0:
        raise Unfaithful
    m.shape, m.strides, m["size"] = m["size"], m["stride"], [min(size, 1) for size in m["size"]]


@_shrinks("_weight_int8pack_mm _weight_int4pack_mm_for_cpu")
def _quantized_product(m: Miniature) -> None:
    """The weight stays, since the kernels count on whole vectors of it."""
    m.cut(Place("self 0"))
