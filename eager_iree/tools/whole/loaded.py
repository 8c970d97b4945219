"""Calls the `main` of an ordinary IREE module on the eager backend's arrays."""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import iree.runtime as rt
import numpy as np
import torch

from ...runtime.array import BlockArray
from ...runtime.hal import Driver, HalDevice, keep_forever
from ...runtime.memory import Block


@functools.cache
def _thread_pool(threads: int, process: int) -> HalDevice:
    """A forked child gets its own, since it inherits no threads."""
    rt.flags.parse_flags(f"--task_topology_group_count={threads}")
    return keep_forever(HalDevice.on_host("local-task"))


class LoadedModule:
    def __init__(self, device: Driver, module: bytes) -> None:
        self._device, self._module = device, module
        self._loaded: dict[HalDevice, tuple[rt.VmContext, rt.VmModule]] = {}

    def __call__(self, arguments: Sequence[Any], dtypes: Sequence[torch.dtype]) -> list[BlockArray]:
        """The results, of these dtypes, may share memory with the arguments and with each other."""
        device, threads = self._device, torch.get_num_threads()
        hal_device = device.hal_device if device.target.is_gpu or threads == 1 else _thread_pool(threads, os.getpid())
        inputs, results = rt.VmVariantList(len(arguments)), rt.VmVariantList(len(dtypes))
        for argument in arguments:
            if isinstance(argument, BlockArray):
                inputs.push_ref(argument._buffer_view)
            else:
                (inputs.push_float if isinstance(argument, float) else inputs.push_int)(argument)
        with device.activate():
            if hal_device not in self._loaded:
                self._loaded[hal_device] = hal_device.load(self._module)
            context, module = self._loaded[hal_device]
            context.invoke(module.lookup_function("main"), inputs, results)
        return [self._array(results.get_as_object(i, rt.HalBufferView), dtype) for i, dtype in enumerate(dtypes)]

    def _array(self, view: rt.HalBufferView, dtype: torch.dtype) -> BlockArray:
        nbytes = math.prod(view.shape) * dtype.itemsize
        mapped = nbytes and not self._device.target.is_gpu
        host = view.map().asarray([nbytes], np.dtype(np.uint8)) if mapped else None
        return BlockArray(self._device, Block(view.get_buffer(), host), tuple(view.shape), dtype)
