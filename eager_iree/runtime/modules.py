"""Calls a function of an ordinary IREE module, which schedules its own dispatches, on a driver's arrays."""

import math
from collections.abc import Sequence

import iree.runtime as rt
import numpy as np
import torch

from ..core.spec import Number
from .array import BlockArray
from .cpu.driver import thread_count, thread_pool
from .hal import Driver, HalDevice
from .memory import Block

# IREE's own kernels assume it of every buffer.
_ALIGNMENT = 64


def _dtype_of(view: rt.HalBufferView) -> torch.dtype:
    return getattr(torch, np.dtype(rt.HalElementType.map_to_dtype(view.element_type)).name)


class ModuleFunction:
    """A module that is `shared` by several functions stays loaded. Any other is unloaded with this object."""

    def __init__(self, driver: Driver, module: bytes, name: str, shared: bool) -> None:
        self._driver, self._module, self._name, self._shared = driver, module, name, shared
        self._loaded: dict[HalDevice, tuple[rt.VmContext, rt.VmFunction]] = {}

    def __del__(self) -> None:
        self._driver.discard(self._loaded)

    def _function(self) -> tuple[rt.VmContext, rt.VmFunction]:
        driver, threads = self._driver, thread_count()
        device = driver.hal_device if driver.target.is_gpu or threads == 1 else thread_pool(threads, purpose="modules")
        if device not in self._loaded:
            if self._shared:
                self._loaded[device] = device.function(self._module, self._name)
            else:
                context, module = device.load(self._module)
                self._loaded[device] = context, module.lookup_function(self._name)
        return self._loaded[device]

    def __call__(
        self, arguments: Sequence[BlockArray | Number], dtypes: Sequence[torch.dtype] | None = None
    ) -> list[BlockArray]:
        """It waits for the results. `dtypes` are theirs, which IREE knows only up to their sign."""
        driver = self._driver
        inputs, results = rt.VmVariantList(len(arguments)), rt.VmVariantList(1)
        aligned = [self._aligned(x) if isinstance(x, BlockArray) else x for x in arguments]
        for argument in aligned:
            if isinstance(argument, BlockArray):
                inputs.push_ref(argument.finished_view())
            else:
                (inputs.push_float if isinstance(argument, float) else inputs.push_int)(argument)
        with driver.activate():
            context, function = self._function()
            context.invoke(function, inputs, results)
            views = [results.get_as_object(i, rt.HalBufferView) for i in range(len(results))]
            arrays = list(map(self._copy, views, dtypes or map(_dtype_of, views)))
            driver.synchronize()
            del views, results  # CUDA frees a buffer only while its context is current.
        return arrays

    def _aligned(self, array: BlockArray) -> BlockArray:
        """Only a borrowed tensor can be out of line."""
        if not array.block.address % _ALIGNMENT:
            return array
        copy = self._driver.allocator(math.prod(array.size), array.element)()
        self._driver.copy(copy, array)
        return copy.view(array.size, array.element)

    def _copy(self, view: rt.HalBufferView, dtype: torch.dtype) -> BlockArray:
        """A result may be an argument, another result or a constant of the module, and a storage can be written."""
        driver, shape = self._driver, tuple(view.shape)
        array = driver.allocator(math.prod(shape), dtype)()
        if array.nbytes and driver.target.is_gpu:
            driver.copy(array, BlockArray(driver, Block(view.get_buffer()), shape, dtype))
        elif array.nbytes:
            driver.upload(array, view.map().asarray([array.nbytes], np.dtype(np.uint8)))
        array.size = shape
        return array
