"""Symbolic sizes: their values in one call, and whether a graph that was traced with them still holds."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _sizes(value: Any) -> Sequence[Any]:
    return value.shape if isinstance(value, torch.Tensor) else [value]


def _only_chose_a_general_path(guard: Any) -> bool:
    """PyTorch's kernels compare strides to see whether they can skip a copy. The copy is right for a batch of 1 too,
    where it could have been skipped. A comparison with 1 does change results, as in `squeeze`."""
    in_kernel = str(guard.sloc.framework_loc).startswith("_ops.py") or "torch/_ops.py" in str(guard.sloc.framework_loc)
    return in_kernel and getattr(guard.expr, "rel_op", "") == "!=" and 1 not in guard.expr.args


class Sizes:
    """`traced` are a graph's inputs as fake tensors and symbolic numbers; `given` are one call's."""

    def __init__(self, traced: Sequence[Any], given: Sequence[Any]) -> None:
        self._pairs = [pair for a, b in zip(traced, given, strict=True) for pair in zip(_sizes(a), _sizes(b))]
        symbolic = [(size.node, value) for size, value in self._pairs if isinstance(size, torch.SymInt)]
        self._values = {node.expr: value for node, value in symbolic if node.expr.free_symbols}
        self._environment = symbolic[0][0].shape_env if symbolic else None

    def _evaluate(self, expression: Any) -> Any:
        if expression in self._values:
            return self._values[expression]
        return expression.subs(self._values)

    def of(self, value: Any) -> Any:
        """`value`, or a structure of them, with a number for each symbolic one."""

        def concrete(item: Any) -> Any:
            return item.node.pytype(self._evaluate(item.node.expr)) if isinstance(item, _SYMBOLIC) else item

        return fx.node.map_aggregate(value, concrete)

    def hold(self) -> bool:
        """Whether the sizes are tied as they were, and pass each test that the traced code made of them."""
        if any(self.of(size) != value or (value == 0 and type(size) is not int) for size, value in self._pairs):
            return False
        if self._environment is None:
            return True
        environment = self._environment
        known = {symbol: value for symbol, value in self._values.items() if symbol.is_Symbol}
        tests = [guard.expr for guard in environment.guards if not _only_chose_a_general_path(guard)]
        tests += [test.expr for group in environment.deferred_runtime_asserts.values() for test in group]
        # A test that is left open is about a size that depends on data.
        if any(environment.replace(test).subs(known) == False for test in tests):  # noqa: E712
            return False
        return all(value in environment.var_to_range[symbol] for symbol, value in known.items())
