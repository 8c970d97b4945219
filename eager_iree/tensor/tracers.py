"""PyTorch's tracers, which treat a tensor subclass that they do not know as a black box.

`make_fx` and fake tensors take ours for plain ones. Dynamo leaves their frames uncompiled, so that the ops run on IREE,
and the control-flow operators, which count on Dynamo, then run as the Python that they stand for.
"""

import threading
import weakref
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

import torch

from ..compat import hooks
from ..compat import torch as internals
from ..core.storage import Storage
from ..dispatch.reading import to_host
from ..dispatch.wrapper import DeviceTensor
from ..lowering.call import flatten
from . import memory
from .state import out_of_the_way, state


class _Thread(threading.local):
    # Whether Dynamo has just left the frame of a control-flow operator uncompiled.
    skipped_operator = False


_thread = _Thread()
# Functions that reach a device tensor other than through their arguments, and that tensor's storage.
_capturing: weakref.WeakKeyDictionary[CodeType, weakref.ref[Storage]] = weakref.WeakKeyDictionary()


class _WithOurs(tuple[type, ...]):
    def __contains__(self, kind: Any) -> bool:
        return super().__contains__(kind) or issubclass(kind, DeviceTensor)


def _unless_ours(is_foreign: Callable[[object], bool]) -> Callable[[object], bool]:
    return lambda value: not isinstance(value, DeviceTensor) and is_foreign(value)


def _faking_copies(convert: Callable[..., Any]) -> Callable[..., Any]:
    def fake(converter: object, mode: object, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if isinstance(tensor, DeviceTensor):
            # The converter remembers a tensor for as long as it lives.
            known = vars(converter).setdefault("eager_iree_copies", torch.utils.weak.WeakIdKeyDictionary())
            if tensor not in known:
                with internals.unobserved():
                    known[tensor] = memory.relabelled_as(to_host(tensor), tensor)
            tensor = known[tensor]
        return convert(converter, mode, tensor, *args, **kwargs)

    return fake


class _MetDeviceTensor(BaseException):
    """Ends a trace. Dynamo would take an `Exception` for a fault of its own."""


def _stopping_at_ours(describe: Callable[..., Any]) -> Callable[..., Any]:
    def run(builder: object, value: object) -> Any:
        if type.__subclasscheck__(DeviceTensor, type(value)):
            raise _MetDeviceTensor(weakref.ref(value._view.storage))  # type: ignore[attr-defined]
        return describe(builder, value)

    return run


def _holds_ours(values: Iterable[object]) -> bool:
    return any(type.__subclasscheck__(DeviceTensor, type(value)) for value in flatten(list(values)))


def _skipping_ours(compile_frame: Callable[..., Any]) -> Callable[..., Any]:
    def run(compiler: object, frame: Any, *args: Any, **kwargs: Any) -> Any:
        captured = _capturing.get(frame.f_code)
        if not (state.device or (captured and captured()) or _holds_ours(frame.f_locals.values())):
            try:
                return compile_frame(compiler, frame, *args, **kwargs)
            except _MetDeviceTensor as met:
                if not hooks.is_compiling_operator():  # All calls of an operator have the same code.
                    _capturing[frame.f_code] = met.args[0]
        _thread.skipped_operator = hooks.is_compiling_operator()
        return hooks.run_frame_uncompiled()

    return run


def _as_python(call: Callable[..., Any]) -> Callable[..., Any]:
    """Autograd follows the operator's own ops, and so reaches the tensors that its functions capture."""

    def run(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        skipped, _thread.skipped_operator = _thread.skipped_operator, False
        if (skipped or state.device or _holds_ours((args, kwargs))) and not internals.is_tracing_ops():
            definition = hooks.operator_definition(operator)
            if definition is not None:
                with out_of_the_way():
                    return definition(*args, **kwargs)
        return call(operator, *args, **kwargs)

    return run


def install() -> None:
    hooks.TYPES_THAT_FX_RECORDS.replace(_WithOurs)
    hooks.IS_FOREIGN_TO_FAKES.wrap(_unless_ours)
    hooks.MAKE_FAKE.wrap(_faking_copies)
    hooks.DESCRIBE_FOR_DYNAMO.wrap(_stopping_at_ours)
    hooks.COMPILE_FRAME.wrap(_skipping_ours)
    hooks.CALL_OPERATOR.wrap(_as_python)
