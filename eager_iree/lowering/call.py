"""What is known of an op, and of one call of it apart from its values."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..compat import torch as internals
from ..compat.torch import Op
from ..core.device import Device
from ..core.storage import Layout
from ..ops.registry import Rule, rules_for

# These update their running statistics without saying so in their schema.
_HIDDEN_WRITES = dict.fromkeys(("native_batch_norm", "_batch_norm_impl_index"), ("running_mean", "running_var"))
_HIDDEN_WRITES["batch_norm_update_stats"] = ("running_mean", "running_var")


class Signature:
    """What an op's schema and rules say of all its calls.

    `targets` name the arguments that take its results; `written`, all that it may change.
    """

    def __init__(self, op: Op) -> None:
        self.op, self.name = op, str(op)
        schema = internals.schema(op)
        self.names = [argument.name for argument in schema.arguments]
        self.form, self.rules = rules_for(op)
        declared = [a for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write]
        self.written = [a.name for a in declared] + list(_HIDDEN_WRITES.get(internals.base_name(op), ()))
        self.outs = [a.name for a in declared if a.is_out]
        in_place = [a.name for a in declared[:1] if self.form is not op or schema.returns]
        self.targets = self.outs or (in_place if internals.base_name(op).endswith("_") else [])
        self.returns = len(schema.returns)
        dynamic = bool(self.rules) and all(rule.dynamic for rule in self.rules if not rule.composite)
        self.dynamic = {
            argument.name: dynamic and str(argument.type) in ("number", "Optional[number]", "Tensor")
            for argument in schema.arguments
        }
        self.dynamic_positions = list(self.dynamic.values())

    def arguments(self, names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """The named arguments, with lists flattened and absent ones left out."""
        given = dict(zip(self.names, args)) | kwargs
        values = [given.get(name) for name in names]
        return [x for value in values for x in (value if type(value) is list else [value]) if x is not None]


@dataclasses.dataclass(frozen=True)
class TensorSlot:
    index: int


@dataclasses.dataclass(frozen=True)
class NumberSlot:
    index: int
    kind: type


class Operand(NamedTuple):
    """It shares the storage of operand `base` (maybe itself), and starts `delta` elements after it."""

    layout: Layout
    base: int
    delta: int


def substitute(value: Any, replace: Callable[[Any], Any]) -> Any:
    """Maps over nested lists, tuples and dicts. Much quicker than a pytree."""
    kind = type(value)
    if kind is list or kind is tuple:
        return kind([substitute(item, replace) for item in value])
    if kind is dict:
        return {name: substitute(item, replace) for name, item in value.items()}
    return replace(value)


def flatten(value: Any) -> list[Any]:
    leaves: list[Any] = []
    substitute(value, leaves.append)
    return leaves


class Ambient(NamedTuple):
    """PyTorch's global settings that a call's results or errors depend on."""

    default_dtype: torch.dtype
    deterministic: bool
    only_warns: bool
    fills_new_memory: bool
    # PyTorch's choice of a convolution kernel, and so the layout of its result, depends on these two.
    uses_onednn: bool
    has_threads: bool

    @classmethod
    def now(cls) -> Ambient:
        return cls._make(internals.ambient_settings())


@dataclasses.dataclass(eq=False)
class Call:
    """A call with slots in place of its tensors and of the numbers that change from call to call."""

    signature: Signature
    device: Device
    ambient: Ambient
    args: tuple
    kwargs: dict[str, Any]
    operands: list[Operand]
    number_kinds: list[type]
    rule: Rule | None = None

    def fill(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> tuple[tuple, dict[str, Any]]:
        def replace(value: Any) -> Any:
            if type(value) is TensorSlot:
                return tensors[value.index]
            return numbers[value.index] if type(value) is NumberSlot else value

        return substitute((self.args, self.kwargs), replace)

    @property
    def has_complex_numbers(self) -> bool:
        return any(type(value) is complex for value in (*self.args, *self.kwargs.values()))

    def slots(self, names: Sequence[str]) -> list[int]:
        return [slot.index for slot in self.signature.arguments(names, self.args, self.kwargs)]
