"""Runs the Python body of a custom op on the device.

Only running a body shows whether it computes on the host. So it gets tensors that refuse their memory, and if it asks
for that, its writes and draws are undone and the op falls back.
"""

import contextvars
import functools
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import interrupts
from ..compat import torch as internals
from ..compat.torch import Op
from ..core.device import Device
from ..core.storage import Storage, meta_of
from ..errors import UnsupportedOpError
from ..lowering.call import Signature, flatten, substitute
from ..ops.registry import Unsupported
from . import host
from .composite import Dispatch, OnDevice
from .expansions import CORRECTED
from .queue import queue
from .reading import from_host
from .scan import Invocation
from .wrapper import DeviceTensor, new_tensor, rebind

_COMPUTES_ON_HOST = "its body reads tensors' memory on the host"
_running: contextvars.ContextVar["_Attempt | None"] = contextvars.ContextVar("attempt", default=None)
_signature = functools.cache(Signature)


def refuse_memory() -> None:
    """Comes before a device tensor hands out its memory, or an array that should share it."""
    if (attempt := _running.get()) is not None:
        attempt.wants_memory = True  # The body may catch the error.
        raise RuntimeError(f"{internals.NO_POINTER} of a tensor on an IREE device")


class _Attempt(OnDevice):
    """One run of a body. It knows every device tensor that the body has seen, and how to undo what it has changed."""

    def __init__(self, dispatch: Dispatch, device: Device) -> None:
        super().__init__(dispatch, device)
        self.wants_memory = False
        self._seen: weakref.WeakValueDictionary[int, DeviceTensor] = weakref.WeakValueDictionary()
        self._temporaries: weakref.WeakSet[Storage] = weakref.WeakSet()
        self._undo: dict[object, Callable[[], object]] = {}

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        signature, kwargs = _signature(op), kwargs or {}
        # The parts of such an op may write what its own schema does not mention.
        if not signature.rules and op not in CORRECTED and (expand := internals.implicit_kernel(op)) is not None:
            with self:
                return expand(*args, **kwargs)
        self._prepare_undo(signature, args, kwargs)
        operands = [x for x in flatten((args, kwargs)) if isinstance(x, torch.Tensor)]
        if any(map(internals.has_own_dispatch, operands)) or not (operands or op.namespace == "aten"):
            results = op(*args, **kwargs)  # The native core can repeat it.
        else:
            results = self._dispatch(op, args, kwargs, self._device)
        for x in flatten(results):
            if isinstance(x, DeviceTensor) and not any(x is operand for operand in operands):
                if op.is_view and id(args[0]) not in self._seen:
                    continue  # It shows a tensor from outside the body.
                self.watch(x)
                if op.namespace == "aten" and not op.is_view and internals.base_name(op) != "_unsafe_view":
                    self._temporaries.add(x._view.storage)
        return results

    def watch(self, tensor: DeviceTensor) -> DeviceTensor:
        internals.refuse_any_pointer(tensor)
        self._seen[id(tensor)] = tensor
        return tensor

    def _prepare_undo(self, signature: Signature, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if torch.Tag.nondeterministic_seeded in signature.op.tags:
            generator = next(iter(signature.arguments(["generator"], args, kwargs)), torch.default_generator)
            self._undo.setdefault(generator, functools.partial(generator.set_state, generator.get_state()))
        if torch.Tag.inplace_view in signature.op.tags:
            return
        for x in signature.arguments(signature.written, args, kwargs):
            if not (x.numel() and host.is_strided_cpu(x)):
                continue
            storage = x._view.storage if isinstance(x, DeviceTensor) else x.untyped_storage()
            place = storage, x.storage_offset(), meta_of(x)
            if storage not in self._temporaries and place not in self._undo:
                shape = [size if stride else 1 for size, stride in zip(x.shape, x.stride())]
                elements = x.as_strided(shape, x.stride())
                self._undo[place] = functools.partial(elements.copy_, elements.clone())

    def undo(self) -> None:
        while self._undo:
            self._undo.popitem()[1]()

    def return_kept_tensors(self) -> None:
        """Makes plain what the body has kept, such as a cached table. Its next call may run anywhere."""
        kept = [x for x in self._seen.values() if internals.is_held_only_by_python(x)]
        if kept:
            queue.finish()
            for tensor, plain in zip(kept, host.Mirror(kept, written=kept).on_host(kept)):
                is_parameter = isinstance(tensor, torch.nn.Parameter)
                internals.exchange(tensor, torch.nn.Parameter(plain, tensor.requires_grad) if is_parameter else plain)


class BodyPlan:
    """The call runs the Python kernel that PyTorch would run on the CPU, until that turns out to need the host."""

    def __init__(self, device: Device, dispatch: Dispatch) -> None:
        self._device, self._dispatch, self._needs_host = device, dispatch, False

    def run(self, invocation: Invocation) -> Any:
        signature = invocation.signature
        body = internals.python_kernel(signature.op)
        if body is None or self._needs_host:
            raise Unsupported(_COMPUTES_ON_HOST if body else "it has no rule")
        aliased = signature.arguments(signature.written, invocation.args, invocation.kwargs)
        if (signature.op.is_view and invocation.plain) or not all(isinstance(x, DeviceTensor) for x in aliased):
            raise Unsupported("it writes or views a plain tensor")
        attempt = _Attempt(self._dispatch, self._device)
        with internals.unobserved(), internals.resolving_lazy_views():
            try:
                results = self._attempt(attempt, body, invocation)
            except UnsupportedOpError:
                attempt.undo()
                raise
            except Exception as error:
                # C++ code gets the refusal from PyTorch, and the body may raise another error from it.
                attempt.wants_memory |= internals.NO_POINTER in "".join(traceback.format_exception(error))
                if not attempt.wants_memory:
                    raise
            finally:
                if attempt.wants_memory:
                    self._needs_host = True
                    attempt.undo()
                attempt.return_kept_tensors()
        if attempt.wants_memory:
            raise Unsupported(_COMPUTES_ON_HOST)
        return results

    def _attempt(self, attempt: _Attempt, body: Callable[..., Any], invocation: Invocation) -> Any:
        arguments = tuple(invocation.args), invocation.kwargs
        tensors = {id(x): x for x in flatten(arguments) if isinstance(x, torch.Tensor)}
        stand_ins = {key: attempt.watch(self._alias(x)) for key, x in tensors.items()}
        originals = {id(stand_ins[key]): x for key, x in tensors.items()}
        args, kwargs = substitute(arguments, lambda x: stand_ins.get(id(x), x))

        def run() -> Any:
            token = _running.set(attempt)
            try:
                with attempt:
                    return body(*args, **kwargs)
            finally:
                _running.reset(token)

        def result(x: Any) -> Any:
            is_dense = isinstance(x, DeviceTensor) or (isinstance(x, torch.Tensor) and host.is_plain(x))
            return originals[id(x)] if id(x) in originals else self._alias(x) if is_dense else x

        results = interrupts.interruptible(run)
        if attempt.wants_memory:
            return None
        for x in invocation.signature.arguments(invocation.signature.written, *arguments):
            if (view := stand_ins[id(x)]._view) != x._view:
                rebind(x, *view)
        return substitute(results, result)

    def _alias(self, tensor: torch.Tensor) -> DeviceTensor:
        """Another object for a device tensor, or a copy of a plain one."""
        return new_tensor(*tensor._view) if isinstance(tensor, DeviceTensor) else from_host(self._device, tensor)
