"""Plans for a device on the upstream lowering.

A module computes one functional op on dense operands. The rest is done around it: an in-place or `out=` op is the
functional one and a copy, a strided operand is gathered first, and indices and divisors are checked.
"""

import collections
import contextvars
import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .. import locks
from ..compat import torch as internals
from ..compat.torch import Op
from ..compiler.probe import probe
from ..compiler.worker import Failure
from ..config import log, settings
from ..core import dtypes
from ..core.device import Device, UpstreamKernel
from ..core.program import Dense, Invoke
from ..core.spec import Number
from ..core.storage import Meta
from ..errors import CompileError, EagerIREEError
from ..lowering import rules
from ..lowering.call import Call, NumberSlot, flatten, substitute
from ..lowering.lowered import Outputs
from ..lowering.metadata import Description
from ..lowering.upstream import aten as lowering
from ..lowering.upstream import decompositions, moves
from ..lowering.upstream.expressions import Expansion
from ..lowering.upstream.varying import History, Site
from ..ops.registry import Rule, Unsupported, bind, functional_form
from .composite import CompositePlan, Dispatch, OnDevice
from .guarding import Guard
from .jobs import not_compiled
from .plans import FallbackPlan, KernelPlan, Plan
from .scan import Invocation

aten = torch.ops.aten

_DEPENDS_ON_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_UNINITIALISED = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
_COPIES = (aten.clone.default, aten._to_copy.default, aten.lift_fresh_copy.default, aten.copy_.default)
_MAX_VARIANTS = 256
_MAX_DEPTH = 12
NO_LOWERING = "torch-mlir has no lowering for it"

# How often each op has run as its decomposition.
decomposed: collections.Counter[str] = collections.Counter()
_histories: weakref.WeakKeyDictionary[Device, History] = weakref.WeakKeyDictionary()
# The plans whose decompositions are running. Some of PyTorch's lead back to the op itself.
_decomposing: contextvars.ContextVar[tuple[object, ...]] = contextvars.ContextVar("decomposing", default=())
# If set, it is given each call that runs as a module, and the function that runs it.
module_watcher: contextvars.ContextVar[Callable[[Invocation, Callable[[], Any]], Any] | None]
module_watcher = contextvars.ContextVar("module_watcher", default=None)


def early_plan(call: Call, dispatch: Dispatch) -> Plan | None:
    """The plan of a call that PyTorch need not be asked about. For any other, it leaves `call.rule` fit for that."""
    op, rule = call.signature.op, call.rule
    if any(x.layout.dtype not in dtypes.NAMES or x.layout.lazy for x in call.operands):
        odd = next(x.layout for x in call.operands if x.layout.dtype not in dtypes.NAMES or x.layout.lazy)
        return FallbackPlan(f"modules do not compute in {odd.dtype if not odd.lazy else 'lazily negated views'}")
    if (definition := internals.prim_definition(op) or (rule.definition if rule else None)) is not None:
        return _Direct(definition, call.device, dispatch)
    form = functional_form(op)
    importable = form is not None and op.namespace == "aten" and lowering.is_importable(form)
    varies = bool(_DEPENDS_ON_VALUES.intersection(op.tags))
    if rule is not None and rule.data_dependent:
        if not importable or varies or rule.when is not None or torch.Tag.nondeterministic_seeded in op.tags:
            return CompositePlan(call, None, dispatch)
        call.rule = dataclasses.replace(rule, data_dependent=False)
    elif rule is None:
        if form is None or varies or op.namespace != "aten":
            return FallbackPlan(NO_LOWERING)
        if not importable and not decompositions.decompositions(form, None):
            return FallbackPlan(f"{NO_LOWERING}, and PyTorch no decomposition")
        call.rule = Rule(op)  # For PyTorch's description, which looks at a rule's traits.
    return None


def plan(call: Call, description: Description, dispatch: Dispatch) -> Plan:
    """Raises `Unsupported`."""
    signature, results = call.signature, Outputs.of(call, description).results
    op, form = signature.op, functional_form(signature.op)
    if not signature.returns and not signature.written:  # It only checks values, and a module cannot raise.
        raise Unsupported(NO_LOWERING)
    for meta in results:
        if meta is not None and (type(meta) is not Meta or meta.dtype not in dtypes.NAMES):
            raise Unsupported(f"modules do not compute in {getattr(meta, 'dtype', 'numbers')}")
    if results and all(meta is None or 0 in meta.shape for meta in results):
        return KernelPlan(lowering.allocate_only(call, description), description)
    if internals.base_name(op) in _UNINITIALISED:
        if not call.ambient.fills_new_memory:
            return KernelPlan(lowering.allocate_only(call, description), description)
        assert results[0] is not None
        value, dtype = rules.filler(results[0].dtype), results[0].dtype
        return _composite(call, description, dispatch, lambda *_, **__: torch.full((), value, dtype=dtype))
    if op in _COPIES and len(call.operands) == 1 + len(signature.targets):
        if len({meta.dtype for meta in (*results, call.operands[-1].layout.meta) if meta is not None}) == 1:
            if "map" in call.device.capabilities.kinds:
                return KernelPlan(dataclasses.replace(rules.lower(call, description), fusable=False), description)
            return _CopyPlan(call, description)
        if op is aten.copy_.default:
            return _Direct(lambda x, source, *_: x.copy_(source.to(x.dtype)), call.device, dispatch)
    if op is aten.copy_.default:
        return _Direct(lambda x, number, *_: x.fill_(number), call.device, dispatch)
    if signature.targets and form is not None and form is not op:
        return _WritingPlan(call, form, dispatch)
    return ModulePlan(call, description, dispatch)


def _composite(call: Call, description: Description, dispatch: Dispatch, function: Callable[..., Any]) -> Plan:
    return CompositePlan(dataclasses.replace(call, rule=Rule(function, composite=True)), description, dispatch)


def _run(chosen: KernelPlan, invocation: Invocation) -> Any:
    """Runs a plan that was chosen by more than the call's key, and so must not be remembered by that key."""
    invocation.device = chosen.call.device
    return chosen.run(invocation)


class _Direct(NamedTuple):
    """The call is another name for `function`."""

    function: Callable[..., Any]
    device: Device
    dispatch: Dispatch

    def run(self, invocation: Invocation) -> Any:
        with OnDevice(self.dispatch, self.device):
            return self.function(*invocation.args, **invocation.kwargs)


class _WritingPlan(NamedTuple):
    """An in-place or `out=` op: its functional `form`, and then a copy to each target."""

    call: Call
    form: Op
    dispatch: Dispatch

    def run(self, invocation: Invocation) -> Any:
        signature, device = self.call.signature, self.call.device
        targets = signature.arguments(signature.targets, invocation.args, invocation.kwargs)
        args, kwargs = bind(signature.op, self.form, invocation.args, invocation.kwargs)
        if signature.outs and kwargs.get("dtype", ...) is None:
            kwargs["dtype"] = targets[0].dtype
        values = flatten(self.dispatch(self.form, args, kwargs, device))
        with OnDevice(self.dispatch, device):
            for target, value in zip(targets, values):
                if value is not None and target.numel():
                    target.copy_(value.reshape(target.shape) if value.numel() == target.numel() else value)
        return None if not signature.returns else targets[0] if signature.returns == 1 else tuple(targets)


class _CopyPlan:
    """A copy on a device that has no kernels but upstream modules."""

    def __init__(self, call: Call, description: Description) -> None:
        self._call, self._description = call, description
        self._plans: dict[bool, KernelPlan] = {}

    def run(self, invocation: Invocation) -> Any:
        layout = self._call.operands[0].layout
        fills = not self._call.signature.targets or (
            lowering.lies_dense(layout.meta) and invocation.storages[0].nbytes == layout.nbytes
        )
        if fills not in self._plans:
            self._plans[fills] = KernelPlan(moves.lower_copy(self._call, self._description, fills), self._description)
        return _run(self._plans[fills], invocation)


class _Refusal(NamedTuple):
    """Why a call has no module: torch-mlir declined it for this `reason`, or else broke with this `error`."""

    reason: str
    error: CompileError | None = None


class ModulePlan:
    """A functional op runs as a module if torch-mlir can lower that, and otherwise as its decomposition.

    torch-mlir is asked at the first call, since planning must not wait for a compiler.
    """

    def __init__(self, call: Call, description: Description, dispatch: Dispatch) -> None:
        self._call, self._description, self._dispatch = call, description, dispatch
        self._results = Outputs.of(call, description).results
        # The operands that a module cannot take where they lie, or may overwrite.
        self._copied = [not lowering.lies_dense(operand.layout.meta) for operand in call.operands]
        self._guard = Guard(call.signature.op, self._results, call.device, dispatch)
        self._variants: dict[tuple, KernelPlan] = {}
        self._refusal: _Refusal | None = None
        self._expansion: Expansion | None = None
        given = lowering.named_arguments(call)
        # The order of a norm chooses the code, and IREE's host code cannot compute with it.
        self._bakes_numbers = any(type(given.get(name)) is NumberSlot for name in ("ord", "p"))
        declared = [name for name in call.signature.written if given.get(name) is not None]
        if not lowering.is_importable(call.signature.op) or (declared and given.get("training", True)):
            self._refusal = _Refusal(NO_LOWERING)
        elif not all(meta is None or lowering.lies_dense(meta) for meta in self._results):
            self._refusal = _Refusal("its result has gaps, which a module cannot give")

    def run(self, invocation: Invocation) -> Any:
        signature, device = self._call.signature, self._call.device
        args, kwargs = bind(signature.op, signature.op, invocation.args, invocation.kwargs)
        given = dict(zip(signature.names, args)) | kwargs
        replacements, is_safe = self._guard.check(given)
        if replacements:
            args = [replacements.get(name, value) for name, value in zip(signature.names, args)]
            return self._dispatch(signature.op, args, kwargs, device)
        if (function := decompositions.restated(signature.op, given)) is not None:
            return _composite(self._call, self._description, self._dispatch, function).run(invocation)
        if is_safe and self._refusal is None:
            copied = None
            while copied != self._copied:  # Lowering the call may show that more operands need copies.
                copied = list(self._copied)
                found = self._variant(dense := self._gathered(invocation))
            if isinstance(found, KernelPlan):
                watcher, run = module_watcher.get(), functools.partial(_run, found, dense)
                return run() if watcher is None else watcher(dense, run)
            self._refusal = None if found.error is not None and found.error.transient else found
        else:
            found = self._refusal or _Refusal("torch-mlir's lowering would read outside its operand")
        if found.error is None:
            return self._decompose(invocation, found.reason)
        raise not_compiled(signature.name, found.error) if settings().strict else Unsupported(str(found.error))

    def _gathered(self, invocation: Invocation) -> Invocation:
        """The call with a dense copy of each operand that needs one."""
        wanted = [copied or offset != 0 for copied, offset in zip(self._copied, invocation.offsets)]
        if not any(wanted):
            return invocation
        flags, row_major = iter(wanted), {"memory_format": torch.contiguous_format}

        def gather(x: Any) -> Any:
            if not isinstance(x, torch.Tensor) or not next(flags):
                return x
            return self._dispatch(aten.clone.default, (x,), row_major, self._call.device)

        args, kwargs = substitute((tuple(invocation.args), invocation.kwargs), gather)
        return Invocation(invocation.signature, args, kwargs, invocation.device)

    def _variant(self, invocation: Invocation) -> KernelPlan | _Refusal:
        def key() -> tuple:
            return *invocation.key, repr(invocation.numbers) if self._bakes_numbers else None

        found: KernelPlan | _Refusal | None = self._variants.get(key())
        if found is None:
            found = self._lower(dataclasses.replace(invocation.call(), rule=self._call.rule), invocation.numbers)
            if isinstance(found, KernelPlan):
                if len(self._variants) >= _MAX_VARIANTS:
                    self._variants = {}
                self._variants[key()] = found
        return found

    def _lower(self, call: Call, numbers: Sequence[Number]) -> KernelPlan | _Refusal:
        """Tries the most general module that is called for first."""
        with locks.core:
            history = _histories.setdefault(call.device, History())
            family, values = history.family(call, lowering.named_arguments(call), self._results)
            free = family.free_sites(values)
        # A plan serves one value of each bool.
        open_numbers = [x if type(x) is bool or self._bakes_numbers else None for x in numbers]
        found = self._attempt(call, free, open_numbers)
        if free and not (isinstance(found, KernelPlan) and _compiles(found)):
            log.info("%s does not compile with dynamic sizes, and takes a compile for each", call.signature.name)
            family.refused.add(free)
            found = self._attempt(call, free := frozenset(), open_numbers)
        if isinstance(found, _Refusal) and found.error is None and None in open_numbers:
            found, self._bakes_numbers = self._attempt(call, free, list(numbers)), True
        if isinstance(found, KernelPlan):
            with locks.core:
                family.record(values, free)
        return found

    def _attempt(self, call: Call, free: frozenset[Site], baked: Sequence[Number | None]) -> KernelPlan | _Refusal:
        try:
            lowered = lowering.lower(call, self._description, free, baked)
        except Unsupported as reason:
            return _Refusal(f"{NO_LOWERING}: {reason}")
        step = lowered.program().steps[-1]
        assert type(step) is Invoke
        answer = probe(step.source)
        if not isinstance(answer, Failure):
            for operand in (step.operands[position] for position in answer):
                if type(operand) is Dense:
                    self._copied[operand.slot] = True
            return KernelPlan(lowered, self._description)
        if answer.is_rejection:
            return _Refusal(f"{NO_LOWERING} with these arguments")
        return _Refusal("", answer.as_error(f"The module for {call.signature.name}"))

    def _decompose(self, invocation: Invocation, reason: str) -> Any:
        """Each time that a decomposition leads back to this plan, the next one is taken."""
        signature, rule, running = self._call.signature, self._call.rule, _decomposing.get()
        functions = decompositions.decompositions(signature.op, rule)
        if rule is not None and not rule.composite and signature.rules:
            functions.append(lambda *_, **__: self._expand(invocation))
        why = "and PyTorch no decomposition"

        def run(*args: Any, **kwargs: Any) -> Any:
            nonlocal why
            for function in functions[running.count(self) :] if len(running) < _MAX_DEPTH else ():
                try:
                    if (results := function(*args, **kwargs)) is not NotImplemented:
                        return tuple(results) if isinstance(results, tuple) else results
                except (RuntimeError, AssertionError, TypeError, ValueError, IndexError) as error:
                    if isinstance(error, EagerIREEError | torch.OutOfMemoryError):
                        raise
                    why = f"and its decomposition fails: {str(error).partition(chr(10))[0]}"
            raise Unsupported(f"{reason}, {why}")

        token = _decomposing.set((*running, self))
        try:
            results = _composite(self._call, self._description, self._dispatch, run).run(invocation)
        finally:
            _decomposing.reset(token)
        if not decomposed[signature.name]:
            log.info("%s is decomposed: %s", signature.name, reason)
        decomposed[signature.name] += 1
        return results

    def _expand(self, invocation: Invocation) -> list[torch.Tensor | None]:
        if self._expansion is None:
            with locks.core:
                self._expansion = Expansion(self._call, self._results)
        tensors = [x for x in flatten((tuple(invocation.args), invocation.kwargs)) if isinstance(x, torch.Tensor)]
        return self._expansion.evaluate(tensors, invocation.numbers)


def _compiles(found: KernelPlan) -> bool:
    """It waits for the compiler."""
    try:
        kernel: UpstreamKernel = found.runner.kernels()[-1]  # type: ignore[assignment]
        kernel.wait()
        kernel.invoker(found.runner.program.steps[-1])  # type: ignore[arg-type]
    except CompileError:
        return False
    return True
