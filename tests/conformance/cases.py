"""The calls that are made for one OpInfo entry, and copies of their arguments for each side."""

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_utils import noncontiguous_like
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

ENTRIES = {entry.full_name: entry for entry in op_db}

_MOST_SAMPLES = 200
_MOST_ERRORS = 24
_MOST_GROWN = 6000
# Eager reads and writes out of bounds when these entries' operands do not fit each other.
_UNCHECKED = ("lu_unpack", "_segment_reduce")
# Interpreting their kernels takes minutes for all but the first sample.
_SLOW = ("grid_sampler_3d",)


class Case(NamedTuple):
    """`call(place, input, args, kwargs)` runs it; `place` puts a tensor that it makes on the same side."""

    label: str
    call: Callable[..., Any]
    arguments: tuple


def dtype_of(column):
    return torch.float32 if column in ("gradients", "upstream") else getattr(torch, column)


def applies(entry, column):
    if column == "gradients":
        return entry.supports_autograd and torch.float32 in entry.supported_backward_dtypes("cpu")
    return dtype_of(column) in entry.supported_dtypes("cpu")


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def is_strided(tensor):
    return tensor.layout is torch.strided and tensor.device.type in ("cpu", "iree") and not tensor.is_nested


def copied(arguments, place):
    """Copies of the arguments' whole storages, viewed with the same strides, offsets and sharing."""
    storages, tensors = {}, {}

    def copy(tensor):
        if not is_strided(tensor):
            return tensor.detach().clone().requires_grad_(tensor.requires_grad)
        if id(tensor) not in tensors:
            plain = tensor.detach()
            storage = plain.untyped_storage()
            key = id(storage), plain.dtype
            if key not in storages:
                storages[key] = storage, place(torch.empty(0, dtype=plain.dtype).set_(storage).clone())
            view = storages[key][1].as_strided(plain.shape, plain.stride(), plain.storage_offset())
            view = view.conj() if plain.is_conj() else view
            view = view._neg_view() if plain.is_neg() else view
            tensors[id(tensor)] = view.detach().requires_grad_(tensor.requires_grad)
        return tensors[id(tensor)]

    return tree_map_only(torch.Tensor, copy, arguments)


def _spread(samples, limit):
    """At most `limit` samples, evenly spaced from the first to the last."""
    if not limit or len(samples) <= limit:
        return samples
    return [samples[(len(samples) - 1) * i // max(limit - 1, 1)] for i in range(limit)]


def _calling(function):
    return lambda place, x, args, kwargs: function(x, *args, **kwargs)


def _with_out(entry, arguments):
    """Passes empty tensors as `out=`, so that the op must also resize them."""
    x, args, kwargs = copied(arguments, lambda tensor: tensor)
    try:
        results = entry.op(x, *args, **kwargs)
    except Exception:  # The functional form reports it.
        return None
    dtypes = [tensor.dtype for tensor in tensors_in(results)]

    def call(place, x, args, kwargs):
        outs = tuple(place(torch.empty(0, dtype=dtype)) for dtype in dtypes)
        return entry.op(x, *args, **kwargs, out=outs[0] if torch.is_tensor(results) else outs), outs

    return call if dtypes else None


def _with_gradients(entry, sample):
    def call(place, x, args, kwargs):
        results = sample.output_process_fn_grad(entry.op(x, *args, **kwargs))
        results = [tensor for tensor in tensors_in(results) if tensor.requires_grad]
        inputs = [tensor for tensor in tensors_in((x, args, kwargs)) if tensor.requires_grad]
        generator = torch.Generator().manual_seed(0)
        seeds = [place(torch.randn(y.shape, generator=generator).to(y.dtype)) for y in results]
        found = torch.autograd.grad(results, inputs, seeds, allow_unused=True) if results else ()
        # PyTorch differentiates these by other formulas for any tensor subclass, with other strides.
        return [gradient.contiguous() for gradient in found] if entry.name in ("ormqr", "prod") else found

    return call


def _misfits(arguments):
    """The arguments with one tensor made longer, or given another dtype: most such calls are invalid."""
    tensors = [tensor for tensor in tensors_in(arguments) if is_strided(tensor)]
    for tensor in tensors[:3]:
        changed = [tensor.double(), tensor.to(torch.int16)]
        changed += [torch.cat([tensor, tensor], dim) for dim in {0, tensor.ndim - 1} if tensor.ndim]
        for new in changed:
            yield tree_map_only(torch.Tensor, lambda x, old=tensor, new=new: new if x is old else x, arguments)


def _channels_last(tensor):
    if not is_strided(tensor) or tensor.ndim < 3:
        return tensor
    return tensor.detach().movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_(tensor.requires_grad)


def _tiled(arguments, sizes, factor, first):
    """Tiles each dimension of these sizes, from `first` on. If that is 0, integers that equal them grow too."""

    def grow(x):
        if type(x) is int and x in sizes and x > 2 and not first:
            return x * factor
        if not (torch.is_tensor(x) and is_strided(x) and x.ndim):
            return x
        repeats = [factor if size in sizes and dim >= first else 1 for dim, size in enumerate(x.shape)]
        if x.numel() * math.prod(repeats) > _MOST_GROWN:
            raise OverflowError
        return x.detach().repeat(repeats).requires_grad_(x.requires_grad)

    return tree_map(grow, arguments)


def _grown(arguments):
    """Larger arguments, which may or may not be valid: all sizes grow, then the first tensor's, then each of those."""
    tensors = tensors_in(arguments)
    every = {size for tensor in tensors for size in tensor.shape}
    own = set(tensors[0].shape) if tensors else set()
    for sizes, factor, first in [(every, 3, 0), (own, 3, 2), *(({size}, 5, 0) for size in sorted(own))]:
        with contextlib.suppress(OverflowError):
            if sizes - {0}:
                yield _tiled(arguments, sizes, factor, first)


def _other_sizes_and_layouts(case, forms):
    label, call, arguments = case
    grown = enumerate(_grown(arguments)) if "grown" in forms else ()
    cases = [Case(f"{label}, grown {i}", call, changed) for i, changed in grown]
    if "channels_last" in forms and any(tensor.ndim > 2 for tensor in tensors_in(arguments)):
        for label, _, arguments in [case, *cases[:2]]:
            cases.append(Case(f"{label}, channels last", call, tree_map_only(torch.Tensor, _channels_last, arguments)))
    return cases


def cases_of(entry, column, limit, forms):
    """The functional form takes `limit` samples. Each other form takes the largest of those.

    `grown` and `channels_last` also take the one with the most dimensions.
    """
    torch.manual_seed(0)
    gradients = column == "gradients"
    if entry.name in _UNCHECKED:
        forms = set(forms) - {"grown", "misfits"}
    elif entry.name in _SLOW and "grown" in forms:
        forms, limit = set(forms) - {"grown", "misfits"}, 1
    found = entry.sample_inputs("cpu", dtype_of(column), requires_grad=gradients, set_seed=False)
    samples = _spread(list(enumerate(itertools.islice(found, _MOST_SAMPLES if limit else None))), limit)
    cases = [
        Case(f"sample {number}", _with_gradients(entry, s) if gradients else _calling(entry.op), _arguments(s))
        for number, s in samples
    ]
    if not cases:
        return cases
    largest = max(cases, key=lambda case: sum(x.numel() for x in tensors_in(case.arguments)))
    deepest = max(cases, key=lambda case: max((x.ndim for x in tensors_in(case.arguments) if x.numel()), default=0))
    for case in [largest] if deepest is largest else [largest, deepest]:
        cases += _other_sizes_and_layouts(case, forms)
    if gradients:
        return cases
    label, call, arguments = largest
    if "strided" in forms:
        gapped = tree_map_only(torch.Tensor, lambda x: noncontiguous_like(x) if is_strided(x) else x, arguments)
        cases.append(Case(f"{label}, non-contiguous", call, gapped))
    if "inplace" in forms and entry.inplace_variant is not None:
        cases.append(Case(f"{label}, in place", _calling(entry.inplace_variant), arguments))
    # A factory reaches the device only through `out=`, so all its samples do.
    for case in cases[: len(samples)] if not tensors_in(arguments) else [largest] if "out" in forms else []:
        if entry.supports_out and (with_out := _with_out(entry, case.arguments)):
            cases.append(Case(f"{case.label}, out=", with_out, case.arguments))
    if "errors" in forms and column in ("float32", "upstream") and entry.error_inputs_func is not None:
        errors = _spread(list(enumerate(entry.error_inputs("cpu", set_seed=False))), limit and _MOST_ERRORS)
        invalid = [Case(f"error {number}", call, _arguments(error.sample_input)) for number, error in errors]
        cases += invalid
        for case in invalid if "grown" in forms else ():
            cases += _other_sizes_and_layouts(case, ["grown"])[:2]
    if "misfits" in forms:
        cases += [Case(f"error: {label}, misfit {i}", call, changed) for i, changed in enumerate(_misfits(arguments))]
    return cases


def _arguments(sample):
    return sample.input, tuple(sample.args), dict(sample.kwargs)
