"""The calls that are made for one OpInfo entry, and copies of their arguments for each side."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_utils import noncontiguous_like
from torch.utils._pytree import tree_leaves, tree_map_only

ENTRIES = {entry.full_name: entry for entry in op_db}

_MOST_SAMPLES = 200
_MOST_ERRORS = 24


class Case(NamedTuple):
    """`call(place, input, args, kwargs)` runs it; `place` puts a tensor that it makes on the same side."""

    label: str
    call: Callable[..., Any]
    arguments: tuple


def dtype_of(column):
    return torch.float32 if column == "gradients" else getattr(torch, column)


def applies(entry, column):
    if column == "gradients":
        return entry.supports_autograd and torch.float32 in entry.supported_backward_dtypes("cpu")
    return dtype_of(column) in entry.supported_dtypes("cpu")


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def is_strided(tensor):
    return tensor.layout is torch.strided and tensor.is_cpu and not tensor.is_nested


def copied(arguments, place):
    """Copies of the arguments' whole storages, viewed with the same strides, offsets and sharing."""
    storages, tensors = {}, {}

    def copy(tensor):
        if not is_strided(tensor):
            return tensor.detach().clone().requires_grad_(tensor.requires_grad)
        if id(tensor) not in tensors:
            plain = tensor.detach().resolve_conj().resolve_neg()
            storage = plain.untyped_storage()
            key = id(storage), plain.dtype
            if key not in storages:
                storages[key] = storage, place(torch.empty(0, dtype=plain.dtype).set_(storage).clone())
            view = storages[key][1].as_strided(plain.shape, plain.stride(), plain.storage_offset())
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
        # PyTorch differentiates `ormqr` by another formula for any tensor subclass, with other strides.
        return [gradient.contiguous() for gradient in found] if entry.name == "ormqr" else found

    return call


def _misfits(arguments):
    """The arguments with one tensor made longer, or given another dtype: most such calls are invalid."""
    tensors = [tensor for tensor in tensors_in(arguments) if is_strided(tensor)]
    for tensor in tensors[:3]:
        changed = [tensor.double(), tensor.to(torch.int16)]
        changed += [torch.cat([tensor, tensor], dim) for dim in {0, tensor.ndim - 1} if tensor.ndim]
        for new in changed:
            yield tree_map_only(torch.Tensor, lambda x, old=tensor, new=new: new if x is old else x, arguments)


def cases_of(entry, column, limit, forms):
    """The functional form takes `limit` samples. Each other form takes the largest of those."""
    torch.manual_seed(0)
    gradients = column == "gradients"
    found = entry.sample_inputs("cpu", dtype_of(column), requires_grad=gradients, set_seed=False)
    samples = _spread(list(enumerate(itertools.islice(found, _MOST_SAMPLES if limit else None))), limit)
    cases = [
        Case(f"sample {number}", _with_gradients(entry, s) if gradients else _calling(entry.op), _arguments(s))
        for number, s in samples
    ]
    if gradients or not cases:
        return cases
    label, call, arguments = max(cases, key=lambda case: sum(x.numel() for x in tensors_in(case.arguments)))
    if "strided" in forms:
        gapped = tree_map_only(torch.Tensor, lambda x: noncontiguous_like(x) if is_strided(x) else x, arguments)
        cases.append(Case(f"{label}, non-contiguous", call, gapped))
    if "inplace" in forms and entry.inplace_variant is not None:
        cases.append(Case(f"{label}, in place", _calling(entry.inplace_variant), arguments))
    is_factory = not tensors_in(arguments)  # It reaches the device only through `out=`.
    if ("out" in forms or is_factory) and entry.supports_out and (with_out := _with_out(entry, arguments)):
        cases.append(Case(f"{label}, out=", with_out, arguments))
    if "errors" in forms and column == "float32" and entry.error_inputs_func is not None:
        errors = _spread(list(enumerate(entry.error_inputs("cpu", set_seed=False))), limit and _MOST_ERRORS)
        cases += [Case(f"error {number}", call, _arguments(error.sample_input)) for number, error in errors]
    if "misfits" in forms:
        cases += [Case(f"error: {label}, misfit {i}", call, changed) for i, changed in enumerate(_misfits(arguments))]
    return cases


def _arguments(sample):
    return sample.input, tuple(sample.args), dict(sample.kwargs)
