"""The table that says how each ATen op runs.

A rule is written for the functional form of an op, and serves its in-place and `out=` forms too. It
gets the op's arguments with defaults filled in, less those that only place or lay out the result.
Calls that PyTorch rejects never reach it.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch

from ..compat import torch as internals
from ..compat.torch import Op, OpPacket

F = TypeVar("F", bound=Callable[..., Any])

_PLACEMENT = ("device", "layout", "pin_memory", "non_blocking", "memory_format")


class Unsupported(Exception):
    """Raised by a rule that cannot run this call; the message is the fallback's reason."""


class _Absent:
    """An op or overload that the installed PyTorch lacks. It has no overloads and no kernels."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, overload: str) -> "_Absent":
        return _Absent(f"{self._name}.{overload}")

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Unsupported(f"its rule needs {self._name}, which this PyTorch lacks")

    def name(self) -> str:
        return self._name.replace(".", "::", 1).removesuffix(".default")

    def overloads(self) -> list[str]:
        return []


class _Lenient:
    """A namespace of ops, or a packet of overloads, in which a name that is not there is `_Absent`."""

    def __init__(self, whole: Any, name: str) -> None:
        self.whole, self._name = whole, name

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.whole, name, None)
        if isinstance(found, OpPacket):
            found = _Lenient(found, f"{self._name}.{name}")
        vars(self)[name] = _Absent(f"{self._name}.{name}") if found is None else found
        return vars(self)[name]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.whole(*args, **kwargs)


# Rules name their ops through this, so that a release of PyTorch that drops one loses a rule, and not the import.
aten: Any = _Lenient(torch.ops.aten, "aten")


@dataclasses.dataclass(frozen=True)
class Rule:
    """
    Attributes:
        composite: `function` runs other ops on device tensors, rather than building expressions.
        dynamic: arguments of schema type Scalar or Tensor that are Python numbers arrive as `Argument`,
            so that one plan serves all their values.
        any_size: whether a call is valid depends only on how its sizes compare with each other and with
            one, and each size of the result is one of them (unless `shape` gives it). Other ops are shrunk
            for PyTorch's checks as `lowering.shrinking` says.
        data_dependent: PyTorch is not asked about the call, so the rule must check it and lay out its
            results itself: their shapes depend on values, or the rule is PyTorch's own CPU definition.
        one_program: the composite's ops depend only on its operands' layouts and its other arguments, not on
            offsets or values. They are then recorded once, fused, and repeated as one program.
        prologue: with `fuse`, the op starts a region, which a product or convolution of its result may join.
        takes_complex: `function` is right for complex tensors too, which a rule gets as `Complex`. Another rule may
            have a function `for_complex`.
        when: the rule applies only if this holds for the call's arguments. It may not look at the values of
            tensors, nor tell apart dynamic numbers of one class.
        definition: for an op that is not ATen's, what the upstream lowering runs instead: a function of tensors.
    """

    function: Callable[..., Any]
    composite: bool = False
    dynamic: bool = False
    any_size: bool = False
    data_dependent: bool = False
    one_program: bool = False
    prologue: bool = False
    takes_complex: bool = False
    shape: Callable[..., Sequence[int]] | None = None
    when: Callable[..., bool] | None = None
    definition: Callable[..., Any] | None = None


_table: dict[Op | OpPacket, list[Rule]] = {}
_for_complex: dict[Op | OpPacket, Callable[..., Any]] = {}


def rule(*ops: Op | OpPacket, **traits: Any) -> Callable[[F], F]:
    """Registers a function of expressions for these overloads, or for all overloads of a packet.

    It returns an expression per result, in any shape of the right size or that broadcasts to it, and in
    any dtype; or None for a result that is left uninitialised.
    """

    def register(function: F) -> F:
        for op in ops:
            if not isinstance(op, _Absent):
                _table.setdefault(op.whole if isinstance(op, _Lenient) else op, []).append(Rule(function, **traits))
        return function

    return register


def composite(*ops: Op | OpPacket, **traits: Any) -> Callable[[F], F]:
    """Registers a function of tensors. Each op in it runs on the device, factories included."""
    return rule(*ops, composite=True, **traits)


def for_complex(*ops: Op | OpPacket) -> Callable[[F], F]:
    """Registers what replaces the function of these ops' rules in a call with a complex operand, number or result."""

    def register(function: F) -> F:
        _for_complex.update({op.whole if isinstance(op, _Lenient) else op: function for op in ops})
        return function

    return register


def complex_function(form: Op, found: Rule) -> Callable[..., Any] | None:
    return found.function if found.takes_complex else _for_complex.get(form) or _for_complex.get(form.overloadpacket)


def natively(*operands: torch.Tensor) -> contextlib.AbstractContextManager:
    """For a part of a composite that calls no factory. If these operands are on the device, ops on them get there
    without the composite's mode, and so the native core can repeat them."""
    return internals.unobserved() if all(map(internals.has_own_dispatch, operands)) else contextlib.nullcontext()


def registered() -> list[Op | OpPacket]:
    """The overloads and packets that have rules."""
    return list(_table)


def _inputs(op: Op) -> list[tuple[str, str]]:
    arguments = internals.schema(op).arguments
    return [(a.name, str(a.type)) for a in arguments if not a.is_out and a.name not in _PLACEMENT]


def _is_functional(op: Op) -> bool:
    return not internals.schema(op).is_mutable


def _has_no_out(op: Op) -> bool:
    return not any(argument.is_out for argument in internals.schema(op).arguments)


@functools.cache
def functional_form(op: Op) -> Op | None:
    """The overload that returns what `op` writes in place or to `out=`."""
    if _is_functional(op):
        return op
    name = internals.base_name(op)
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_") if name[-2:] != "__" else name
    packet, wanted = internals.sibling(op, name), _inputs(op)
    # The `out=` form of an op that updates its statistics is served by a form that still updates them.
    serves = _has_no_out if name == internals.base_name(op) and not _has_no_out(op) else _is_functional
    candidates = list(filter(serves, internals.overloads(packet))) if packet else []
    for matches in (
        lambda found: found == wanted,
        lambda found: [kind for _, kind in found] == [kind for _, kind in wanted],
        lambda found: [item for item in found if item[0] != "dtype"] == wanted,
    ):
        for other in candidates:
            if matches(_inputs(other)):
                return other
    return None


def rules_for(op: Op) -> tuple[Op, list[Rule]]:
    """The overload whose arguments the rules take, and the rules, conditional ones first."""
    functional = functional_form(op)
    keys: list[tuple[Any, Op]] = [(op, op)]
    if functional is not None:
        keys += [(functional, functional), (functional.overloadpacket, functional)]
    for key, form in [*keys, (op.overloadpacket, op)]:
        if key in _table:
            return form, sorted(_table[key], key=lambda found: found.when is None)
    return op, []


def bind(op: Op, form: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """A call of `op` as arguments for a rule written for `form`."""
    positional, named = list(args), {}
    own = internals.schema(op).arguments
    positional += [kwargs.get(a.name, a.default_value) for a in own[len(args) :] if not a.kwarg_only]
    for argument in internals.schema(form).arguments:
        if argument.kwarg_only and argument.name not in _PLACEMENT:
            default = None if argument.name == "dtype" else argument.default_value
            named[argument.name] = kwargs.get(argument.name, default)
    return positional, named
