"""Exporters, which read tensors' memory from C++ or put them into programs that outlive this process."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import interrupts
from ..compat import hooks
from ..compat import torch as internals
from ..core.storage import Poison
from ..dispatch.reading import to_host
from ..dispatch.wrapper import DeviceTensor
from ..lowering.call import substitute
from . import memory
from .state import out_of_the_way


def _live_tensors() -> list[DeviceTensor]:
    """TorchScript can hold a tensor where Python cannot look, but each of ours has a Python object."""
    frozen = gc.get_freeze_count()
    gc.unfreeze()
    try:
        return [x for x in gc.get_objects() if type.__subclasscheck__(DeviceTensor, type(x))]
    finally:
        if frozen:
            gc.freeze()


@interrupts.held
def _give_memory(undo: contextlib.ExitStack) -> bool:
    """Gives whether there was any tensor to give it to."""
    done: set[int] = set()
    lent: dict[object, torch.UntypedStorage] = {}
    with internals.unobserved():
        for tensor in _live_tensors():
            hollow, (storage, layout, _) = internals.own_storage(tensor), tensor._view
            if id(hollow) in done or "device_storage" in vars(hollow) or isinstance(storage.data, Poison):
                continue
            done.add(id(hollow))
            if storage not in lent:
                lent[storage] = memory.present_bytes(storage, layout.device)
            window = lent[storage][:]
            vars(hollow)["device_storage"] = storage, layout.device
            undo.callback(vars(hollow).pop, "device_storage")
            internals.swap_memory(hollow, window)
            undo.callback(internals.swap_memory, hollow, window)
    return bool(done)


class _HostResults(internals.DispatchMode):
    """An exporter reads the tensors that it computes, too. So it gets plain ones."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (op.is_view or internals.schema(op).is_mutable):
            args, kwargs = substitute((args, kwargs), lambda x: to_host(x) if isinstance(x, DeviceTensor) else x)
        return op(*args, **(kwargs or {}))


def _with_memory(write: Callable[..., Any]) -> Callable[..., Any]:
    """While `write` runs, every device tensor's own PyTorch storage holds its values."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as undo, out_of_the_way():
            found = _give_memory(undo)
            with _HostResults() if found else contextlib.nullcontext():
                return write(*args, **kwargs)

    return run


def _with_memory_if_needed(show: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        with contextlib.suppress(RuntimeError), out_of_the_way():  # PyTorch finds that a tensor has no memory.
            return show(*args)
        return _with_memory(show)(*args)

    return run


@contextlib.contextmanager
def _on_host(program: object, inputs: Any) -> Iterator[Any]:
    """Inside, a module holds plain copies of its tensors. Gives such copies of the inputs."""
    copies: dict[int, torch.Tensor] = {}

    def plain(tensor: DeviceTensor) -> torch.Tensor:
        if id(tensor) not in copies:
            with internals.without_subclass_functions():
                copies[id(tensor)] = memory.relabelled_as(to_host(tensor), tensor)
        return copies[id(tensor)]

    with contextlib.ExitStack() as undo:
        if isinstance(program, torch.nn.Module):
            undo.callback(internals.reapply, program)
            for module in program.modules():
                for table in (*internals.module_tables(module), vars(module)):
                    for name, value in list(table.items()):
                        if isinstance(value, DeviceTensor):
                            table[name] = plain(value)
                            undo.callback(table.__setitem__, name, value)
            internals.reapply(program)
        has_ours = any(isinstance(x, DeviceTensor) for x in internals.tree_flatten(inputs)[0])
        yield internals.tree_map_only(DeviceTensor, plain, inputs) if has_ours else inputs


def _from_copies(export: Callable[..., Any]) -> Callable[..., Any]:
    def run(program: object, *args: Any, **kwargs: Any) -> Any:
        with out_of_the_way(), _on_host(program, (args, kwargs)) as (args, kwargs):
            return export(program, *args, **kwargs)

    return run


def install() -> None:
    for site in hooks.SCRIPT_WRITERS:
        site.wrap(_with_memory)
    for site in hooks.SCRIPT_PRINTERS:
        site.wrap(_with_memory_if_needed)
    hooks.EXPORT_ONNX.wrap(lambda export: _from_copies(_with_memory(export)))
    hooks.EXPORT_PROGRAM.wrap(_from_copies)
