"""Runs each op on the device and in PyTorch, from the same inputs, and reports where they differ."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import ops
from ..compat import torch as internals
from ..compat.torch import Op
from ..config import log
from ..dispatch import host
from ..dispatch.describing import describe_call
from ..dispatch.host import is_strided_cpu
from ..errors import EagerIREEError
from ..lowering.call import flatten
from ..tensor.enable import OpCall, watch
from .comparison import Difference, compare
from .snapshot import Snapshot, on_host
from .source_lines import user_line

_NEIGHBOURS = 6
_MAX_ORIGINS = 1 << 16
_NO_VALUES = frozenset(
    "empty empty_like empty_strided empty_permuted new_empty new_empty_strided set_ resize_ resize_as_ "
    "_local_scalar_dense _assert_async is_set_to is_same_size is_pinned".split()
)
# These read their forward op's scratch space, and PyTorch's kernels crash on any but their own.
_READ_SCRATCH = frozenset(("mkldnn_rnn_layer_backward",))
# How many leading results are specified. The rest are scratch space, or indices that ties leave open.
_SPECIFIED = dict.fromkeys("topk kthvalue median nanmedian mode _embedding_bag _embedding_bag_forward_only".split(), 1)
_SPECIFIED |= {"mkldnn_rnn_layer": 3, "_ctc_loss": 1}


@dataclasses.dataclass(frozen=True)
class Mismatch:
    """One call whose result differs from PyTorch's.

    `source` is the user's ``file:line``; in backward, `forward_source` is that of the op being differentiated.
    `error` is the largest absolute difference. `reproducer` is a directory, with a script ``reproduce.sh``;
    calls of one op from one line share the first one's.
    """

    op: str
    source: str
    error: float
    reproducer: str | None
    call: str
    summary: str
    forward_source: str | None = None

    def __str__(self) -> str:
        lines = [f"{self.call} at {self.source}", self.summary]
        if self.forward_source is not None:
            lines.insert(1, f"in the backward of {self.forward_source}")
        if self.reproducer is not None:
            lines.append(f"to reproduce: sh {self.reproducer}/reproduce.sh")
        return "\n    ".join(lines)


@dataclasses.dataclass
class Report:
    """`checked` counts the calls that were compared: not views, random draws or fallbacks."""

    mismatches: list[Mismatch] = dataclasses.field(default_factory=list)
    checked: int = 0

    def __str__(self) -> str:
        places: dict[tuple, list[Mismatch]] = {}
        for mismatch in self.mismatches:
            places.setdefault((mismatch.op, mismatch.source, mismatch.forward_source), []).append(mismatch)
        lines = [f"lockstep: {len(self.mismatches):,} of {self.checked:,} checked ops differ from PyTorch"]
        for first, *rest in places.values():
            lines.append(f"  {first}" + (f"\n    and {len(rest):,} more calls from there" if rest else ""))
        return "\n".join(lines)


@functools.cache
def _computes(op: Op) -> bool:
    name = internals.base_name(op)
    skipped = name in _NO_VALUES | _READ_SCRATCH | ops.RANDOM | ops.VIEWS or torch.Tag.inplace_view in op.tags
    # Another library's op runs in PyTorch, and may not be safe to run twice.
    return op.namespace in ("aten", "prims") and not (skipped or op.is_view)


def _can_repeat(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return is_strided_cpu(value) and not internals.is_zero_tensor(value)
    return not isinstance(value, torch.Generator)


class _Checker:
    def __init__(self, rtol: float | None, atol: float | None) -> None:
        self.report, self._rtol, self._atol = Report(), rtol, atol
        self._reproducers: dict[tuple, str | None] = {}
        # The line that made each autograd node, by the node's sequence number.
        self._origins: dict[int, str] = {}

    def __call__(self, call: OpCall, run: Callable[[], Any]) -> Any:
        self._note_origin()
        if not _computes(call.op) or not all(map(_can_repeat, flatten((call.args, call.kwargs)))):
            return run()
        with internals.unobserved():
            before = Snapshot(call)
        with host.noting_fallbacks() as fallbacks:
            results = run()
            with internals.unobserved():
                actual = on_host(before.outputs(results, call.args, call.kwargs))
        with internals.unobserved():
            if before.signature not in fallbacks:
                self.report.checked += 1
                self._check(before, actual)
        return results

    def _note_origin(self) -> None:
        newest = internals.newest_node_number()
        if newest not in self._origins:
            if len(self._origins) >= _MAX_ORIGINS:
                del self._origins[next(iter(self._origins))]
            self._origins[newest] = user_line()

    def _check(self, before: Snapshot, actual: list[Any]) -> None:
        try:
            expected = before.run_in_pytorch()
        except (RuntimeError, IndexError, ValueError) as error:
            self._record(before, Difference(math.inf, f"it ran, but PyTorch raises: {error}"), None)
            return
        noise = torch.Generator().manual_seed(0)

        def neighbours(number: int) -> Iterator[torch.Tensor]:
            with contextlib.suppress(RuntimeError):  # Moved inputs can leave the op's domain.
                for _ in range(_NEIGHBOURS):
                    other = before.run_in_pytorch(noise)[number]
                    if other.shape == expected[number].shape:
                        yield other

        count = _SPECIFIED.get(internals.base_name(before.call.op))
        if internals.base_name(before.call.op) == "sort" and not before.kwargs.get("stable"):
            count = 1
        for number, (got, want) in enumerate(zip(actual[:count], expected)):
            if got is None or want is None or not _can_repeat(want):
                continue  # A backward op may leave out, or work out, a gradient that was not asked for.
            pair = torch.as_tensor(got), torch.as_tensor(want)
            difference = compare(*pair, self._rtol, self._atol, functools.partial(neighbours, number))
            if difference is not None:
                self._record(before, difference, (number, pair[1]))
                return

    def _record(self, before: Snapshot, difference: Difference, wrong: tuple[int, torch.Tensor] | None) -> None:
        name, node = before.signature.name, internals.running_node_number()
        place = name, user_line(), None if node is None else self._origins.get(node)
        call, summary = describe_call(name, before.args, before.kwargs), difference.summary
        if wrong is not None and place not in self._reproducers:
            from .reproducer import save_reproducer  # It imports IREE's runtime.

            try:
                self._reproducers[place] = save_reproducer(before, *wrong, difference, f"{call} at {place[1]}")
            except (EagerIREEError, OSError) as error:
                self._reproducers[place], summary = None, f"{summary} (no reproducer: {error})"
        mismatch = Mismatch(name, place[1], difference.error, self._reproducers.get(place), call, summary, place[2])
        self.report.mismatches.append(mismatch)
        log.info("lockstep: %s", mismatch)


@contextlib.contextmanager
def lockstep(rtol: float | None = None, atol: float | None = None) -> Iterator[Report]:
    """Inside, each of this thread's device ops is repeated in PyTorch from the same inputs, in backward too.

    The program goes on with the device's results, and a wrong one is blamed only on the op that made it.
    Integers must be equal. Floats must be within `atol + rtol * abs(expected)`; the defaults follow the dtype,
    the result's typical size, and how far rounding the inputs moves PyTorch's own result.
    """
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not (isinstance(value, int | float) and value >= 0):
            raise ValueError(f"{name} must be a number that is not negative, not {value!r}")
    checker = _Checker(rtol, atol)
    with watch(checker):
        yield checker.report
