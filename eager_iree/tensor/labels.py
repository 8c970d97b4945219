"""Users' subclasses of `Tensor` on a device: `as_subclass`, and the constructors that do the same.

A tensor has one class, and needs ours. So it gets a class that derives from both, and that passes for the user's: it
has its name, and equals it. The user's class is called its label here.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import native
from ..compat import hooks
from ..compat import torch as internals
from ..core.storage import View
from ..dispatch.wrapper import DeviceTensor
from .state import state

_LABEL = "_eager_iree_label"
_OUR_METHODS = ("tolist", "numpy", "data_ptr", "__dlpack__", "__reduce_ex__", "__copy__", "__deepcopy__", "__repr__")


class _Absent:
    """Hides one of our properties, so that a subclass can have an attribute of that name."""

    def __get__(self, tensor: object, owner: type | None = None) -> Any:
        raise AttributeError("a subclass of Tensor has no elem or backend: use as_subclass(torch.Tensor) first")


def _unseen(method: Callable[..., Any]) -> Callable[..., Any]:
    """What our method does with the tensor is no business of the subclass's `__torch_function__`."""

    @functools.wraps(method)
    def run(*args: Any, **kwargs: Any) -> Any:
        with internals.without_subclass_functions():
            return method(*args, **kwargs)

    return run


@functools.cache
def _base() -> type:
    class Labelled(DeviceTensor.concrete):  # type: ignore[name-defined, valid-type, misc]
        elem = backend = _Absent()

        @classmethod
        def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            with internals.without_subclass_functions():
                return super().__torch_dispatch__(op, types, args, kwargs)

        @property
        def _view(self) -> View:
            with internals.without_subclass_functions():
                return vars(self)["_view"] if native.core is None else super()._view

        @_view.setter
        def _view(self, view: View) -> None:
            self.__dict__["_view"] = view

    # Only now, since PyTorch turns it off in each new class that has a `__torch_dispatch__`.
    Labelled.__torch_function__ = vars(torch.Tensor)["__torch_function__"]
    for name in _OUR_METHODS:
        setattr(Labelled, name, _unseen(getattr(DeviceTensor.concrete, name)))
    return Labelled


def _label(kind: type) -> Any:
    return vars(kind).get(_LABEL, kind)


@functools.cache
def _metaclass(own: type) -> type:
    class Passing(own):  # type: ignore[misc, valid-type]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return _label(cls)(*args, **kwargs)

        def __eq__(cls, other: object) -> bool:
            return isinstance(other, type) and _label(cls) is _label(other)

        def __hash__(cls) -> int:
            return type.__hash__(_label(cls))

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, _label(cls))

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, _label(cls))

    return Passing


@functools.cache
def _on_device(label: type) -> type:
    names = {
        _LABEL: label,
        "__module__": label.__module__,
        "__qualname__": label.__qualname__,
        "__doc__": label.__doc__,
    }
    # Parameter's own versions read the tensor's memory, or rebuild it with a constructor that may take other arguments.
    for name in ("__reduce_ex__", "__deepcopy__"):
        if getattr(label, name) is getattr(torch.nn.Parameter, name):
            names[name] = getattr(_base(), name)
    both = _metaclass(type(label))(label.__name__, (label, _base()), names)
    if "__torch_function__" in vars(both):
        del both.__torch_function__
    return both


def label_of(tensor: torch.Tensor) -> type[torch.Tensor] | None:
    """The tensor's class, or the one that it passes for, unless that is PyTorch's or ours."""
    label = _label(type(tensor))
    return None if label in (torch.Tensor, torch.nn.Parameter) or issubclass(label, DeviceTensor) else label


def relabel(fresh: torch.Tensor, kind: type) -> torch.Tensor:
    """Changes the class of a device tensor that nothing else refers to."""
    if not (isinstance(kind, type) and issubclass(kind, torch.Tensor)):
        raise TypeError(f"cls must be a subclass of torch.Tensor, not {kind!r}")
    label = _label(kind)
    if label is torch.nn.Parameter:
        internals.mark_as_parameter(fresh)
    if label in (torch.Tensor, torch.nn.Parameter):
        label = DeviceTensor.concrete
    fresh.__class__ = label if issubclass(label, DeviceTensor) else _on_device(label)
    return fresh


def like(tensor: torch.Tensor, fresh: torch.Tensor) -> torch.Tensor:
    return fresh if label_of(tensor) is None else relabel(fresh, type(tensor))


def make_subclass(label: type[torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    return hooks.MAKE_SUBCLASS.current()(label, tensor)


def _plain_class(kind: Any) -> Any:
    return _label(kind) if isinstance(kind, type) else kind


def _as_subclass(usual: Callable[..., Any]) -> Callable[..., Any]:
    def as_subclass(self: torch.Tensor, cls: type) -> torch.Tensor:
        if not isinstance(self, DeviceTensor):
            return usual(self, _plain_class(cls))
        with internals.without_any_functions():
            return relabel(torch.ops.aten.alias.default(self), cls)

    return as_subclass


def _make_subclass(usual: Callable[..., Any]) -> Callable[..., Any]:
    def make(cls: type, data: torch.Tensor, require_grad: bool = False, **kwargs: Any) -> torch.Tensor:
        if not isinstance(data, DeviceTensor):
            return usual(_plain_class(cls), data, require_grad, **kwargs)
        with internals.without_any_functions():
            return relabel(data.detach().requires_grad_(require_grad), cls)

    return make


def _new_tensor(usual: Callable[..., Any]) -> Callable[..., Any]:
    """`Subclass(data)`, for a class that leaves `__new__` to `Tensor`."""

    def new(cls: type, *args: Any, **kwargs: Any) -> torch.Tensor:
        if cls is torch.Tensor or not (state.device or any(isinstance(x, DeviceTensor) for x in args)):
            return usual(_label(cls), *args, **kwargs)
        made = usual(torch.Tensor, *args, **kwargs)
        return relabel(made, cls) if isinstance(made, DeviceTensor) else torch.Tensor.as_subclass(made, cls)

    return new


def _new_parameter(usual: Callable[..., Any]) -> Callable[..., Any]:
    """Given any subclass of `Tensor`, PyTorch would forget which subclass of `Parameter` was asked for."""

    def new(cls: type, data: Any = None, requires_grad: bool = True) -> torch.Tensor:
        if cls is not torch.nn.Parameter and isinstance(data, DeviceTensor):
            return make_subclass(cls, data).requires_grad_(requires_grad)
        return usual(cls, data, requires_grad)

    return new


def install() -> None:
    hooks.AS_SUBCLASS.wrap(_as_subclass)
    hooks.MAKE_SUBCLASS.wrap(_make_subclass, static=True)
    hooks.NEW_TENSOR.wrap(_new_tensor, static=True)
    hooks.NEW_PARAMETER.wrap(_new_parameter, static=True)
