"""Calls as text, for the log and for reports."""

from collections.abc import Sequence
from typing import Any

import torch

from ..lowering.call import substitute


class _Brief(str):
    def __repr__(self) -> str:
        return str(self)


def describe_call(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    """As in ``aten.add.Tensor(float32[2, 3], 1, alpha=2)``. It reads no values."""

    def brief(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            shape = "nested" if value.is_nested else list(value.shape)
            return _Brief(f"{str(value.dtype).removeprefix('torch.')}{shape}")
        return _Brief("storage") if isinstance(value, torch.UntypedStorage) else value

    parts = [repr(substitute(value, brief)) for value in args]
    parts += [f"{key}={substitute(value, brief)!r}" for key, value in kwargs.items()]
    return f"{name}({', '.join(parts)})"
