"""The DeviceArray that holds a storage."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import iree.runtime as rt
import ml_dtypes
import numpy as np
import torch

from ..compat.iree_runtime import LazyDeviceArray
from ..core.storage import InBlock
from .memory import Block

if TYPE_CHECKING:
    from .hal import Driver


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    name = str(dtype).removeprefix("torch.")
    return np.dtype(getattr(ml_dtypes, name, name))


class BlockArray(LazyDeviceArray, InBlock):
    """An array in a block of device memory. A pooled block goes back with the last array that shows it.

    `to_host` copies: a mapping could outlive the array, and see the block's next use.
    """

    parent: BlockArray | None = None
    start = 0

    def __init__(self, owner: Driver, block: Block, size: tuple[int, ...], element: torch.dtype) -> None:
        self.owner, self.block, self.size, self.element = owner, block, size, element

    def view(self, size: tuple[int, ...], element: torch.dtype, start: int = 0) -> BlockArray:
        """Part of the same memory, from byte `start`. Only transfers take one that starts past zero."""
        part = BlockArray(self.owner, self.block, size, element)
        part.parent, part.start = self, self.start + start
        return part

    @property
    def nbytes(self) -> int:
        return math.prod(self.size) * self.element.itemsize

    @property
    def dtype(self) -> np.dtype:
        return numpy_dtype(self.element)

    @property
    def shape(self) -> list[int]:
        return list(self.size)

    def hal_device(self) -> rt.HalDevice:
        return self.owner.hal

    def finished_view(self) -> rt.HalBufferView:
        self.owner.synchronize()
        element_type = rt.dtypes.map_dtype_to_hal_element_type(self.dtype)
        return rt.HalBufferView(self.block.buffer, self.shape, element_type)

    def copy_to_host(self) -> np.ndarray:
        data = np.empty(self.nbytes, np.uint8)
        if self.nbytes:
            self.owner.download(self, data)
        return data.view(self.dtype).reshape(self.size)
