"""Every use of a private name of IREE's runtime, so that a new release is checked in one place."""

import abc
from typing import Any

import iree.runtime as rt
import numpy as np

create_hal_driver = rt._binding.create_hal_driver
disable_leak_checker = rt._binding.disable_leak_checker


def buffer_view(array: rt.DeviceArray) -> rt.HalBufferView:
    return array._buffer_view


def reinterpreted(array: rt.DeviceArray, shape: tuple[int, ...], dtype: np.dtype) -> rt.DeviceArray:
    """The same memory, as an array of another shape or type."""
    element_type = rt.dtypes.map_dtype_to_hal_element_type(dtype)
    view = rt.HalBufferView(array._buffer_view.get_buffer(), list(shape), element_type)
    return rt.DeviceArray(array._device, view, array._implicit_host_transfer, dtype)


class LazyDeviceArray(rt.DeviceArray):
    """A `DeviceArray` that makes on demand what the base class sets up in advance, and is never mapped."""

    _implicit_host_transfer = True
    _override_dtype = _mapped_memory = _host_array = None

    @abc.abstractmethod
    def hal_device(self) -> rt.HalDevice: ...

    @abc.abstractmethod
    def finished_view(self) -> rt.HalBufferView:
        """Its buffer, once every pending write has reached it."""

    @abc.abstractmethod
    def copy_to_host(self) -> np.ndarray: ...

    @property
    def _device(self) -> rt.HalDevice:
        return self.hal_device()

    @property
    def _buffer_view(self) -> rt.HalBufferView:
        return self.finished_view()

    def _transfer_to_host(self, implicit: bool) -> np.ndarray:
        return self.copy_to_host()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.to_host(), dtype)
