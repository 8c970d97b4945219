"""An imported graph, compiled for a device, as a function of plain or wrapped tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ... import interrupts
from ...backends.iree import IreeDevice
from ...backends.modules import IreeModule, blame
from ...compat import torch as internals
from ...compiler.build import Build
from ...config import log, settings
from ...core import strides as st
from ...core.device import Loans, RunFailure
from ...core.program import Dense, Invoke, Program, Scalar
from ...core.source import AtenSource, Pipeline
from ...core.storage import Layout, Meta, Storage
from ...counters import counters
from ...dispatch.reading import to_host
from ...dispatch.wrapper import DeviceTensor, new_tensor
from ...runtime import observe
from ...runtime.array import BlockArray
from ...runtime.runner import ProgramRunner
from .imported import ImportedGraph
from .repairs import value_of
from .shapes import Sizes
from .targets import Destination

PIPELINES = ("linalg", "tosa")


def check_pipeline(pipeline: str) -> None:
    if pipeline not in PIPELINES:
        raise ValueError(f"pipeline must be one of {', '.join(map(repr, PIPELINES))}, not {pipeline!r}")


def _dense(slot: int, like: torch.Tensor) -> Dense:
    return Dense(slot, tuple(size if type(size) is int else None for size in like.shape), like.dtype)


def _program(graph: ImportedGraph, source: AtenSource) -> Program:
    """One invocation. Its operands are the graph's tensors in order, and its values the graph's numbers."""
    traced = [value_of(node) for node in graph.reference.graph.find_nodes(op="placeholder")]
    operands: list[Dense | Scalar] = []
    count = 0
    for value in [traced[i] for i in graph.passed] + traced[len(graph.inputs) :]:
        operands.append(_dense(count, value) if isinstance(value, torch.Tensor) else Scalar(len(operands) - count))
        count += isinstance(value, torch.Tensor)
    results = [_dense(slot, like) for slot, like in enumerate(graph.results, count)]
    results += [Dense(count + len(results) + i, (), torch.float32) for i in range(len(graph.faults))]
    return Program(graph.label, (Invoke(source, tuple(operands), tuple(results)),), count, len(results))


class GraphCall(NamedTuple):
    """One call of a compiled graph, as watchers see it. `inputs` end with the random draws."""

    compiled: "CompiledGraph"
    inputs: list[Any]


class CompiledGraph:
    """Making one waits for the compiler, and raises `CompileError` if that fails."""

    def __init__(self, graph: ImportedGraph, destination: Destination, pipeline: Pipeline) -> None:
        self.graph, self.destination, self.source = graph, destination, AtenSource(graph.source, pipeline)
        build = Build(self.source, destination.target, "a whole graph", graph.label)
        if not build.from_disk:
            log.info("compiling %s as a whole, as no cached module has its graph and input types", graph.label)
        build.module(lambda failure: blame(self.source, graph.label, failure))
        counters.disk_hits += build.from_disk
        counters.compiles += not build.from_disk
        if (device := destination.device) is not None:
            module = IreeModule(device.driver, self.source, build, graph.label)
            self._runner = ProgramRunner(_program(graph, self.source), device, lambda *_: module)

    @interrupts.held
    def __call__(self, inputs: Sequence[Any], wrapped: bool) -> list[Any]:
        """With `wrapped`, the results stay on the device."""
        graph, sizes = self.graph, Sizes(self.graph.inputs, inputs)
        self.destination.present()
        with internals.unobserved():
            call = GraphCall(self, [*inputs, *(draw.draw(sizes) for draw in graph.draws)])
            results = observe.watched(settings(), call, lambda: self.run(call.inputs, wrapped))
            return graph.outputs([_restrided(x, like, sizes) for x, like in zip(results, graph.results)], sizes)

    def passed(self, inputs: Sequence[Any]) -> list[Any]:
        """Those of a call's inputs and draws that are the module's arguments."""
        return [inputs[i] for i in self.graph.passed] + list(inputs[len(self.graph.inputs) :])

    def run(self, inputs: Sequence[Any], wrapped: bool) -> list[torch.Tensor]:
        """The module's results, row-major. Use it inside `internals.unobserved()`."""
        graph, device, given = self.graph, self.destination.present(), self.passed(inputs)
        results = [Storage(0) for _ in range(self._runner.program.results)]
        with Loans(device) as loans:
            operands = [Storage(x.nbytes, _argument(x, device, loans)) for x in given if isinstance(x, torch.Tensor)]
            try:
                self._runner.run([*operands, *results], tuple(x for x in given if not isinstance(x, torch.Tensor)))
            except RunFailure as failure:
                raise failure.cause from None
        for (kind, message), count in zip(graph.faults, results[len(graph.results) :]):
            if device.backend.transfer_from_device_to_torch(count.data).item():
                raise kind(f"{message} in {graph.label}")
        return [_result(storage.data, device, wrapped) for storage in results[: len(graph.results)]]


def _argument(tensor: torch.Tensor, device: IreeDevice, loans: Loans) -> BlockArray:
    if isinstance(tensor, DeviceTensor):
        if isinstance(other := tensor._view.layout.device, IreeDevice) and other.driver is device.driver:
            return tensor.elem  # type: ignore[attr-defined]
        tensor = to_host(tensor)
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    return loans.array(flat).view(tuple(tensor.shape), tensor.dtype)


def _result(array: BlockArray, device: IreeDevice, wrapped: bool) -> torch.Tensor:
    if wrapped:
        layout = Layout.of(device, Meta(array.size, st.dense(array.size), array.element))
        return new_tensor(Storage(array.nbytes, array), layout)
    counters.bytes_to_host += array.nbytes
    return device.backend.transfer_from_device_to_torch(array)


def _restrided(result: torch.Tensor, like: torch.Tensor, sizes: Sizes) -> torch.Tensor:
    """IREE's results are row-major. This gives one the order of dimensions that eager PyTorch would."""
    try:
        strides = sizes.of(like.stride())
    except TypeError:  # They depend on data.
        return result
    if strides == result.stride() or not result.numel() or not st.is_dense(tuple(result.shape), strides):
        return result
    return result.new_empty_strided(result.shape, strides).copy_(result)
