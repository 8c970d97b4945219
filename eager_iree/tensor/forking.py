"""Forked processes, such as a `DataLoader`'s workers, which cannot use their parent's GPU.

The tensors on a GPU that a process can reach are downloaded before it is forked, and are plain tensors in it.
"""

import multiprocessing.process
import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from ..backends.drivers import has_open_gpu
from ..compat import hooks
from ..compat import torch as internals
from ..core.storage import Storage
from ..dispatch.wrapper import DeviceTensor
from . import memory
from .reach import tensors_in


class _Thread(threading.local):
    # Each tensor, and what it becomes. The child keeps the list, since it must not free the parent's buffers.
    replacements: tuple[tuple[torch.Tensor, torch.Tensor], ...] = ()


_thread = _Thread()
_inherited: list[object] = []


def _plain_twins(process: multiprocessing.process.BaseProcess) -> tuple[tuple[torch.Tensor, torch.Tensor], ...]:
    copies: dict[Storage, torch.UntypedStorage] = {}
    twins = []
    with internals.unobserved():
        for tensor in tensors_in(process, through_code=True):
            if isinstance(tensor, DeviceTensor) and not tensor._view.layout.device.capabilities.host_memory:
                storage, layout, _ = tensor._view
                if storage not in copies:
                    copies[storage] = memory.present_bytes(storage, layout.device)
                twins.append((tensor, memory.relabelled_as(memory.laid_over(copies[storage], tensor), tensor)))
    return tuple(twins)


def _with_plain_tensors(launch: Callable[..., Any]) -> Callable[..., Any]:
    def run(popen: object, process: multiprocessing.process.BaseProcess) -> Any:
        _thread.replacements = _plain_twins(process) if has_open_gpu() else ()
        try:
            return launch(popen, process)
        finally:
            _thread.replacements = ()

    return run


def _replace() -> None:
    _inherited.append(_thread.replacements)
    for tensor, plain in _thread.replacements:
        internals.exchange(tensor, plain)
    _thread.replacements = ()


def install() -> None:
    hooks.FORK_PROCESS.wrap(_with_plain_tensors)
    os.register_at_fork(after_in_child=_replace)
