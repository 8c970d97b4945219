"""Batches whose parts differ in length: grouped products, and the nested path of `nn.TransformerEncoder`."""

from typing import Any

import torch

from ..compat import torch as internals
from .registry import Unsupported, aten, composite, natively

_KEY_PADDING = 1


@composite(aten._grouped_mm.default)
def grouped_mm(a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor | None, *_: Any) -> torch.Tensor:
    """`offsets` end the groups along the one dimension that a matrix operand lacks a batch for."""
    if offsets is None:
        return torch.bmm(a, b)
    ends = offsets.tolist()
    groups = [slice(start, end) for start, end in zip([0, *ends], ends)]
    if a.dim() == b.dim():
        return torch.stack([a[:, group] @ b[group] for group in groups])
    result = a.new_zeros(a.shape[-2], b.shape[-1])
    for number, group in enumerate(groups):
        if a.dim() == 2:
            result[group] = a[group] @ b[number]
        else:
            result[:, group] = a[number] @ b[:, group]
    return result


class _Padded(torch.Tensor):
    """Stands for the nested tensor that an encoder passes between its layers, as values and their padding.

    Any op but those of that path gets a real nested tensor in its place, and so falls back.
    """

    __torch_function__ = internals.no_torch_function  # type: ignore[assignment]
    dense: torch.Tensor
    padding: torch.Tensor

    @classmethod
    def of(cls, dense: torch.Tensor, padding: torch.Tensor) -> "_Padded":
        padded: Any = internals.make_wrapper(cls, dense.shape, dtype=dense.dtype)
        internals.refuse_pointer(padded)
        padded.dense, padded.padding = dense, padding
        return padded

    def _nested(self) -> torch.Tensor:
        values, padding = (torch.empty(x.shape, dtype=x.dtype).copy_(x) for x in (self.dense, self.padding))
        return aten._nested_tensor_from_mask(values, ~padding, False)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0]
        if op is aten._transformer_encoder_layer_fwd.default and all(x is None for x in args[18:]):
            return cls.of(op(first.dense, *args[1:18], first.padding, _KEY_PADDING), first.padding)
        if op is aten.to_padded_tensor.default and args[2:] == (list(first.shape),):
            return first.dense.masked_fill(first.padding.unsqueeze(-1), args[1])
        nested: dict[int, torch.Tensor] = {}
        args, kwargs = internals.tree_map_only(cls, lambda x: nested.setdefault(id(x), x._nested()), (args, kwargs))
        return op(*args, **kwargs or {})


def _is_batch_with_mask(x: torch.Tensor, mask: torch.Tensor, *_: Any) -> bool:
    return x.dim() == 3 and mask.shape == x.shape[:2] and mask.dtype is torch.bool


@composite(aten._nested_tensor_from_mask_left_aligned.default, data_dependent=True, when=_is_batch_with_mask)
def is_left_aligned(x: torch.Tensor, mask: torch.Tensor) -> bool:
    with natively(mask):
        return bool((mask[:, 1:] <= mask[:, :-1]).all())


@composite(aten._nested_tensor_from_mask.default, data_dependent=True, when=_is_batch_with_mask)
def nest(x: torch.Tensor, mask: torch.Tensor, check: bool) -> torch.Tensor:
    if not is_left_aligned(x, mask):
        raise Unsupported("its padding is not all at the end")
    return _Padded.of(x.masked_fill(~mask.unsqueeze(-1), 0), ~mask)
