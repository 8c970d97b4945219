"""Checks the indices and divisors of a call on the upstream lowering, before its module runs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .. import interrupts
from ..compat import torch as internals
from ..compat.torch import Op
from ..core.device import Device, RunFailure, Runner
from ..core.storage import Meta, Storage
from ..lowering.upstream import guards
from ..lowering.upstream.aten import lies_dense
from ..ops.registry import Unsupported
from .composite import Dispatch, OnDevice
from .queue import queue
from .transfer import read_bytes
from .wrapper import DeviceTensor

_LIMITS = torch.iinfo(torch.int64)


class _Survey(NamedTuple):
    """The least and the greatest of some integers, leaving out one value; and whether that value was `found`."""

    least: int
    greatest: int
    found: bool


class Guard:
    """A bad value raises `Unsupported`, so the call goes to PyTorch, which raises its own error."""

    def __init__(self, op: Op, results: Sequence[Meta | None], device: Device, dispatch: Dispatch) -> None:
        self._op, self._device, self._dispatch = op, device, dispatch
        first = results[0] if results else None
        self._quotient = first.dtype if first is not None and guards.divides_integers(op, first.dtype) else None
        self._runners: dict[tuple[int, torch.dtype], Runner] = {}

    def check(self, given: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        """Gives the arguments that must be replaced, and whether the op's own lowering is safe for these values."""
        if self._quotient is not None:
            self._check_division(given["self"], given["other"], self._quotient)
        wrapped: dict[str, Any] = {}
        is_safe = True
        for index, low, high, ignored, wrap, position in guards.index_bounds(self._op, given):
            least, greatest, has_ignored = self._survey(index, 0 if ignored is None else ignored)
            if least < low or greatest >= high or (has_ignored and ignored is None and not high):
                raise Unsupported("an index is out of range")
            # The lowerings read at an ignored index, and then drop what they read.
            is_safe &= not has_ignored or ignored is None or low <= ignored < high
            if wrap and least < 0:
                with OnDevice(self._dispatch, self._device):
                    index = torch.where(index < 0, index + high, index)
                if position is None:
                    wrapped["index"] = index
                else:
                    wrapped.setdefault("indices", list(given["indices"]))[position] = index
        return wrapped, is_safe

    def _check_division(self, dividend: Any, divisor: Any, dtype: torch.dtype) -> None:
        if self._survey(divisor, 0, dtype).found:
            raise Unsupported("an integer is divided by zero")
        overflows = dtype in (torch.int32, torch.int64) and self._survey(divisor, -1, dtype).found
        if overflows and self._survey(dividend, torch.iinfo(dtype).min, dtype).found:
            raise Unsupported("the lowest integer may be divided by -1")

    def _survey(self, values: Any, sought: int, dtype: torch.dtype | None = None) -> _Survey:
        """With `dtype`, the values are first converted to it."""
        if not isinstance(values, DeviceTensor) or not values.numel():
            with internals.unobserved():
                plain = torch.empty(0) if isinstance(values, DeviceTensor) else torch.as_tensor(values, device="cpu")
                plain = plain.to(dtype or torch.int64).long()
                rest = plain[plain != sought]
                least, greatest = map(int, rest.aminmax()) if len(rest) else (_LIMITS.max, _LIMITS.min)
                return _Survey(least, greatest, len(rest) < plain.numel())
        with OnDevice(self._dispatch, self._device):
            values = values if dtype is None else values.to(dtype)
            if values.storage_offset() or not lies_dense(values._view.layout.meta):
                values = values.clone(memory_format=torch.contiguous_format)
        key = values.numel(), values.dtype
        if key not in self._runners:
            self._runners[key] = self._device.load(guards.survey_program(*key))
        runner, results = self._runners[key], [Storage(8) for _ in _Survey._fields]
        runner.wait()
        queue.finish()
        try:
            interrupts.atomically(lambda: runner.run([values._view.storage, *results], (sought,)))
        except RunFailure as failure:
            raise Unsupported(f"its guard cannot run: {failure.cause}") from None
        with internals.unobserved():
            least, greatest, found = (int(read_bytes(self._device, x, 0, 8).view(torch.int64)) for x in results)
        return _Survey(least, greatest, bool(found))
