"""Runs each op on the device and in PyTorch, from the same inputs, and reports where they differ."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..compat import torch as internals
from ..compat.torch import Op
from ..config import log, options, settings
from ..control import synchronize
from ..dispatch import host
from ..dispatch.describing import describe_call
from ..dispatch.dispatcher import dispatch, planner, signature_of
from ..dispatch.fusion import Region
from ..dispatch.plans import KernelPlan
from ..dispatch.scan import Foreign, Invocation
from ..errors import EagerIREEError
from ..lowering.call import flatten
from ..runtime import observe
from ..tensor.enable import OpCall, suspended, watch
from .comparison import Tolerances
from .regions import RegionSnapshot
from .snapshot import Finding, Replay, Snapshot, can_repeat, computes, on_host, uncounted
from .source_lines import user_line

_MAX_ORIGINS = 1 << 16
_EVIDENCE = {
    "torch-mlir": "its linalg is wrong on the reference backend too",
    "IREE": "the same linalg is right on the reference backend",
    "the backend": "the same module is right on the reference backend",
    "the decomposition": "each of its ops is right by itself",
    "fusion": "each of its ops is right by itself",
}


@dataclasses.dataclass(frozen=True)
class Mismatch:
    """One call whose result differs from PyTorch's.

    `source` is the user's ``file:line``; in backward, `forward_source` is that of the op being differentiated.
    `error` is the largest absolute difference. `reproducer` is a directory, with a script ``reproduce.sh``;
    calls of one op from one line share the first one's. Where it is known, `blame` is ``torch-mlir``, ``IREE``,
    ``the backend``, ``the decomposition`` or ``fusion``.
    """

    op: str
    source: str
    error: float
    reproducer: str | None
    call: str
    summary: str
    forward_source: str | None = None
    blame: str | None = None

    def __str__(self) -> str:
        lines = [f"{self.call} at {self.source}", self.summary]
        if self.forward_source is not None:
            lines.insert(1, f"in the backward of {self.forward_source}")
        if self.blame is not None:
            lines.append(f"at fault: {self.blame}; {_EVIDENCE[self.blame]}")
        if self.reproducer is not None:
            lines.append(f"to reproduce: sh {self.reproducer}/reproduce.sh")
        return "\n    ".join(lines)


@dataclasses.dataclass
class Report:
    """`checked` counts the ops and the compiled graphs that were compared: not views, random draws or fallbacks."""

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


def _fusing_plan(call: OpCall) -> KernelPlan | None:
    """The call's plan, if the call will join a region."""
    signature = signature_of(call.op)
    if not settings().fuse or not signature.rules:
        return None
    try:
        invocation = Invocation(signature, call.args, call.kwargs, None)
        if len(invocation.plain) == len(invocation.storages):
            invocation = Invocation(signature, call.args, call.kwargs, call.device)
        plan = planner.plan_for(invocation)
    except (Foreign, RuntimeError, IndexError, ValueError, TypeError):  # The call itself meets it again.
        return None
    joins = isinstance(plan, KernelPlan) and plan.lowered.fusable and plan.lowered.written.isdisjoint(invocation.plain)
    return plan if joins else None  # type: ignore[return-value]


class _Place(NamedTuple):
    """The user's line, and in backward that of the op being differentiated."""

    source: str
    forward_source: str | None


class _Diagnosis(NamedTuple):
    """`part` is the call within the work that is wrong by itself."""

    reproducer: str | None = None
    blame: str | None = None
    note: str = ""
    part: str = ""


class _RanRegion(NamedTuple):
    """It has no `outputs` if it failed, and ran op by op instead."""

    before: RegionSnapshot
    outputs: list[torch.Tensor] | None
    places: list[_Place]


class _Checker:
    def __init__(self, tolerances: Tolerances) -> None:
        self.report, self._tolerances = Report(), tolerances
        self._diagnoses: dict[tuple[str, _Place], _Diagnosis] = {}
        # The line that made each autograd node, by the node's sequence number.
        self._origins: dict[int, str] = {}
        # The ops that wait to be fused, and the regions that wait to be checked.
        self._deferred: collections.deque[tuple[KernelPlan, _Place]] = collections.deque()
        self._regions: collections.deque[_RanRegion] = collections.deque()
        # The regions within an op that is being checked are that op's affair.
        self._inside = False

    def watch_op(self, call: OpCall, run: Callable[[], Any]) -> Any:
        self._note_origin()
        self.check_regions()
        if not computes(call.op) or not all(map(can_repeat, flatten((call.args, call.kwargs)))):
            return run()
        if (plan := _fusing_plan(call)) is not None:
            self._deferred.append((plan, self._place()))
            return run()
        with internals.unobserved():
            before = Snapshot(call)
        self.check_regions()
        results, was_checked = self._check_op(before, call, run, self._place)
        self.report.checked += was_checked
        return results

    def watch_work(self, work: Any, run: Callable[[], Any]) -> Any:
        if self._inside:
            return run()
        return self._watch_region(work, run) if isinstance(work, Region) else self._watch_graph(work, run)

    @contextlib.contextmanager
    def _within(self) -> Iterator[None]:
        before, self._inside = self._inside, True
        try:
            yield
        finally:
            self._inside = before

    def _check_op(
        self, before: Snapshot, call: OpCall, run: Callable[[], Any], place: Callable[[], _Place]
    ) -> tuple[Any, bool]:
        """The op's results, and whether they were the device's."""
        with self._within():
            with host.noting_fallbacks() as fallbacks:
                results = run()
                with internals.unobserved():
                    actual = on_host(before.outputs(results, call.args, call.kwargs))
            if before.signature in fallbacks:
                return results, False
            with internals.unobserved():
                if (finding := before.check(actual, self._tolerances)) is not None:
                    self._record(before, finding, place())
        return results, True

    def _watch_region(self, region: Region, run: Callable[[], Any]) -> Any:
        """The queue is running, so nothing can be run again yet."""
        places = []
        for plan in (plan for plan in region.path.plans if computes(plan.call.signature.op)):
            while self._deferred and self._deferred[0][0] is not plan:
                self._deferred.popleft()
            places.append(self._deferred.popleft()[1] if self._deferred else self._place())
        if not places:
            return run()
        with internals.unobserved():
            before = RegionSnapshot(region)
        pieces = run()
        with internals.unobserved():
            self._regions.append(_RanRegion(before, None if pieces else before.read_outputs(), places))
        before.release()
        return pieces

    def check_regions(self) -> None:
        while self._regions:
            before, outputs, places = self._regions.popleft()
            self.report.checked += len(places)
            with self._within(), suspended(), internals.unobserved(), uncounted():
                finding = None if outputs is None else before.check(outputs, self._tolerances)
                found = len(self.report.mismatches)
                if finding is not None or before.partial:
                    self._check_op_by_op(before, iter(places))
                if finding is not None and len(self.report.mismatches) == found:
                    self._record(before, finding, places[-1])

    def _check_op_by_op(self, region: RegionSnapshot, places: Iterator[_Place]) -> None:
        def run(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
            if not computes(op):
                return dispatch(op, args, kwargs, region.device)
            call, place = OpCall(op, args, kwargs, region.device), next(places)
            return self._check_op(Snapshot(call), call, lambda: dispatch(*call), lambda: place)[0]

        with options(fuse=False):
            region.through(run, region.arguments_on_device()[0])

    def _watch_graph(self, call: Any, run: Callable[[], Any]) -> Any:
        from .whole.checking import GraphSnapshot  # Whoever has compiled a graph has imported the tracers.

        before = GraphSnapshot(call)
        self.check_regions()
        results = run()
        self.report.checked += 1
        actual = on_host(results)
        if (finding := before.check(actual, self._tolerances)) is None:
            return results

        def diagnose(title: str) -> _Diagnosis:
            module, op = before.wrong_module(finding, actual), before.first_wrong_op(self._tolerances)
            return _Diagnosis(module.save(title), module.blame(), part=op[1] if op else "")

        self._record(before, finding, self._place(), diagnose)
        return results

    def _note_origin(self) -> None:
        newest = internals.newest_node_number()
        if newest not in self._origins:
            if len(self._origins) >= _MAX_ORIGINS:
                del self._origins[next(iter(self._origins))]
            self._origins[newest] = user_line()

    def _place(self) -> _Place:
        node = internals.running_node_number()
        return _Place(user_line(), None if node is None else self._origins.get(node))

    def _diagnose(self, before: Replay, finding: Finding, title: str) -> _Diagnosis:
        """What it imports brings in IREE's runtime and torch-mlir."""
        assert finding.number is not None
        if before.device.capabilities.lowering == "tuned":
            from .reproducer import save_reproducer

            directory = save_reproducer(before, finding.number, finding.expected, finding.difference, title)
            return _Diagnosis(directory, "fusion" if before.fused else None)
        from .bug_report import find_wrong_module, name_of_compiler

        module = find_wrong_module(before, self._tolerances)
        if module is None:
            return _Diagnosis(blame="the decomposition")
        part = "" if module.call.partition("(")[0] == before.name else module.call
        return _Diagnosis(module.save(title), name_of_compiler(module.blame(), before.device), part=part)

    def _record(
        self, before: Replay, finding: Finding, place: _Place, diagnose: Callable[[str], _Diagnosis] | None = None
    ) -> None:
        """`diagnose` is given for a whole graph, whose mismatch takes the name of its first wrong op."""
        call = describe_call(before.name, before.args, before.kwargs) if isinstance(before, Snapshot) else before.name
        if finding.number is not None and (before.name, place) not in self._diagnoses:
            try:
                with uncounted():
                    found = (diagnose or functools.partial(self._diagnose, before, finding))(
                        f"{call} at {place.source}"
                    )
            except (EagerIREEError, OSError) as error:
                found = _Diagnosis(note=f" (no reproducer: {error})")
            self._diagnoses[before.name, place] = found
        reproducer, blame, note, part = self._diagnoses.get((before.name, place), _Diagnosis())
        op = part.partition("(")[0] if part and diagnose else before.name
        call, (largest, summary, *_) = f"{part} in {call}" if part else call, finding.difference
        mismatch = Mismatch(op, place.source, largest, reproducer, call, summary + note, place.forward_source, blame)
        self.report.mismatches.append(mismatch)
        log.info("lockstep: %s", mismatch)


@contextlib.contextmanager
def lockstep(rtol: float | None = None, atol: float | None = None) -> Iterator[Report]:
    """Inside, each of this thread's device ops is repeated in PyTorch from the same inputs, in backward too. So is
    each fused region, and each call of a graph from `compile_module` or `torch.compile`.

    The program goes on with the device's results, and a wrong one is blamed only on the op that made it.
    Integers must be equal. Floats must be within `atol + rtol * abs(expected)`; the defaults follow the dtype,
    the result's typical size, and how far rounding the inputs moves PyTorch's own result. A float that is nearer to
    the float64 result than PyTorch's own is never wrong.
    """
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not (isinstance(value, int | float) and value >= 0):
            raise ValueError(f"{name} must be a number that is not negative, not {value!r}")
    checker = _Checker(Tolerances(rtol, atol))
    synchronize()
    with observe.watching(checker.watch_work):
        try:
            with watch(checker.watch_op):
                yield checker.report
            synchronize()
        finally:
            checker.check_regions()
