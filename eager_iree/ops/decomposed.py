"""Ops that run as PyTorch itself defines them in terms of other ops."""

from collections.abc import Callable
from typing import Any

from .. import torch_internals as internals
from ..torch_internals import Op
from .registry import aten, composite, functional_form


def borrow(find: Callable[[Op], Any], names: str, **traits: Any) -> None:
    """Registers PyTorch's definition for each functional overload of these ops that has one."""
    for name in names.split():
        for op in internals.overloads(getattr(aten, name)):
            if functional_form(op) is op and find(op) is not None:
                composite(op, **traits)(find(op))


borrow(internals.explicit_kernel, "select_backward slice_backward diagonal_backward repeat")
