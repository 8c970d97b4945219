"""Under `run`, keeps loaded weights on the device. Loaders make plain tensors, which every op would upload again."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.modules import module as modules

from ..compat import hooks
from ..compat import torch as internals
from ..dispatch.host import is_strided_cpu
from ..tensor.enable import is_generator_state, shares_an_array
from ..tensor.reach import move_in_place, tensors_in
from ..tensor.state import process, state


def _may_move(tensor: torch.Tensor) -> bool:
    """Not if NumPy or another process counts on its memory."""
    if torch.nn.parameter.is_lazy(tensor) or internals.has_own_dispatch(tensor) or not is_strided_cpu(tensor):
        return False
    if internals.is_transformed(tensor) or not (tensor.numel() and tensor.is_leaf and tensor.grad is None):
        return False
    memory = tensor.untyped_storage()
    return not (internals.is_seen_elsewhere(memory) or shares_an_array(memory) or is_generator_state(tensor))


def _move(tensors: Callable[[], Iterable[torch.Tensor]]) -> None:
    if process.runs_script and state.device and not (state.busy or internals.is_tracing_ops()):
        with internals.without_any_functions():
            move_in_place(list(filter(_may_move, tensors())), state.device)


def _moving_floats(load: Callable[..., Any]) -> Callable[..., Any]:
    """Integers are more often a data set than weights, and a mapped file may be larger than the device."""

    def run(*args: Any, **kwargs: Any) -> Any:
        loaded = load(*args, **kwargs)
        if not kwargs.get("mmap"):
            _move(lambda: filter(torch.is_floating_point, tensors_in(loaded)))
        return loaded

    return run


def _on_registration(module: torch.nn.Module, name: str, tensor: torch.Tensor | None) -> None:
    if tensor is not None:
        _move(lambda: [tensor])


@functools.cache
def install() -> None:
    for site in hooks.LOADERS:
        site.wrap(_moving_floats)
    modules.register_module_parameter_registration_hook(_on_registration)
    modules.register_module_buffer_registration_hook(_on_registration)
