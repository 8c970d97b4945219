"""An imported graph, compiled for a device, as a function of plain or wrapped tensors."""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ... import interrupts
from ...backends.iree import IreeDevice
from ...backends.resolving import DeviceLike, resolve
from ...compat import torch as internals
from ...compiler import cache
from ...config import log
from ...core import strides as st
from ...core.device import Loans
from ...core.storage import Layout, Meta, Storage
from ...counters import counters
from ...dispatch.reading import to_host
from ...dispatch.wrapper import DeviceTensor, new_tensor
from ...errors import EagerIREEError
from ...runtime import observe
from ...runtime.array import BlockArray
from .imported import ImportedGraph
from .loaded import LoadedModule
from .shapes import Sizes

PIPELINES = ("linalg", "tosa")
# IREE's own kernels assume it of every buffer.
_ALIGNMENT = 64


def iree_device(name: DeviceLike) -> IreeDevice:
    device = resolve(name)
    if not isinstance(device, IreeDevice):
        raise EagerIREEError(f"whole modules are compiled by IREE, and {device.backend!r} is not an IREE backend")
    return device


def check_pipeline(pipeline: str) -> None:
    if pipeline not in PIPELINES:
        raise ValueError(f"pipeline must be one of {', '.join(map(repr, PIPELINES))}, not {pipeline!r}")


@functools.cache
def _jobs_identity() -> str:
    return hashlib.sha256(Path(cache.__file__).with_name("module_jobs.py").read_bytes()).hexdigest()


def _build(graph: ImportedGraph, device: IreeDevice, pipeline: str) -> bytes:
    target, disk = device.driver.target, cache.disk_cache()
    symbol = cache.symbol_for(graph.source, target, f"{pipeline} {_jobs_identity()}")  # type: ignore[arg-type]
    entry = disk.read(symbol)
    if entry is not None:
        counters.disk_hits += 1
        return entry.module
    log.info("compiling %s as a whole, as no cached module has its graph and input types", graph.label)
    module = graph.run_job("build_module", pipeline, target)
    counters.compiles += 1
    disk.write(symbol, cache.Entry([symbol], module))
    return module


class CompiledGraph:
    def __init__(self, graph: ImportedGraph, device: IreeDevice, pipeline: str) -> None:
        self.graph, self._device = graph, device
        self._main = LoadedModule(device.driver, _build(graph, device, pipeline))
        self._dtypes = [result.dtype for result in graph.results] + [torch.float32] * len(graph.faults)

    @interrupts.held
    def __call__(self, inputs: Sequence[Any], wrapped: bool) -> list[Any]:
        """With `wrapped`, the results stay on the device."""
        graph, sizes = self.graph, Sizes(self.graph.inputs, inputs)
        main = observe.timed(graph.label, self._device, self._main) if observe.is_on() else self._main
        with internals.unobserved(), Loans(self._device) as loans:
            given = [inputs[i] for i in graph.passed] + [draw.draw(sizes) for draw in graph.draws]
            arguments = [self._argument(x, loans) if isinstance(x, torch.Tensor) else x for x in given]
            arrays = main(arguments, self._dtypes)
            counters.launches += 1
            for (kind, message), count in zip(graph.faults, arrays[len(graph.results) :]):
                if self._device.backend.transfer_from_device_to_torch(count).item():
                    raise kind(f"{message} in {graph.label}")
            results = [self._result(array, wrapped) for array in arrays[: len(graph.results)]]
            return graph.outputs([_restrided(x, like, sizes) for x, like in zip(results, graph.results)], sizes)

    def _argument(self, tensor: torch.Tensor, loans: Loans) -> BlockArray:
        if isinstance(tensor, DeviceTensor):
            if isinstance(other := tensor._view.layout.device, IreeDevice) and other.driver is self._device.driver:
                return tensor.elem  # type: ignore[attr-defined]
            tensor = to_host(tensor)
        flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
        array = self._device.upload(flat) if flat.data_ptr() % _ALIGNMENT else loans.array(flat)
        return array.view(tuple(tensor.shape), tensor.dtype)

    def _result(self, array: BlockArray, wrapped: bool) -> torch.Tensor:
        device, backend = self._device, self._device.backend
        if not wrapped:
            counters.bytes_to_host += array.nbytes
            return backend.transfer_from_device_to_torch(array)
        own = device.allocator(array.nbytes // array.element.itemsize, array.element)()
        if array.nbytes:
            backend.copy_into(own, array)
        layout = Layout.of(device, Meta(array.size, st.dense(array.size), array.element))
        return new_tensor(Storage(array.nbytes, own), layout)


def _restrided(result: torch.Tensor, like: torch.Tensor, sizes: Sizes) -> torch.Tensor:
    """IREE's results are row-major. This gives one the order of dimensions that eager PyTorch would."""
    try:
        strides = sizes.of(like.stride())
    except TypeError:  # They depend on data.
        return result
    if strides == result.stride() or not result.numel() or not st.is_dense(tuple(result.shape), strides):
        return result
    return result.new_empty_strided(result.shape, strides).copy_(result)
