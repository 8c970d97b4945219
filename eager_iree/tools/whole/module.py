"""`compile_module`."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...backends import host_views
from ...backends.resolving import DeviceLike
from ...compat import torch as internals
from ...config import log
from ...core.source import Pipeline
from ...dispatch.wrapper import DeviceTensor
from ...errors import EagerIREEError
from ...tensor.moves import unwrap
from .capture import Arguments, Capture, capture, capture_dynamic, label_of, weights_of
from .compiled import CompiledGraph, check_pipeline
from .targets import Destination, destination

_MAX_KNOWN_CALLS = 1024


class _Variant(NamedTuple):
    """`kind` is all that the trace depends on, apart from the sizes of the call's tensors."""

    kind: tuple
    capture: Capture
    compiled: CompiledGraph


def _flatten(args: tuple, kwargs: Mapping[str, Any]) -> Arguments:
    return Arguments.of((args, dict(sorted(kwargs.items()))))


class CompiledModule:
    """What `compile_module` gives. A call that its graph does not cover compiles another one."""

    def __init__(self, module: Any, example: Arguments, where: Destination, dynamic: bool, pipeline: Pipeline) -> None:
        self._module, self._where, self._dynamic, self._pipeline = module, where, dynamic, pipeline
        self._variants: list[_Variant] = []
        self._known: dict[tuple, _Variant] = {}
        self._variant(example, weights_of(module))

    def __repr__(self) -> str:
        options = f"device={self._where.name!r}, dynamic={self._dynamic}, pipeline={self._pipeline!r}"
        return f"CompiledModule({label_of(self._module)}, {options})"

    def _kind(self, arguments: Arguments, weights: dict[str, torch.Tensor]) -> tuple:
        children = self._module.modules() if isinstance(self._module, torch.nn.Module) else ()
        return (
            tuple((name, x.shape, x.dtype) for name, x in weights.items()),
            tuple(getattr(child, "training", False) for child in children),
            tuple((x.dim(), x.dtype) for x in arguments.tensors),
            (repr(arguments.others), tuple(arguments.places), repr(arguments.structure)),
        )

    def _variant(self, arguments: Arguments, weights: dict[str, torch.Tensor]) -> _Variant:
        kind = self._kind(arguments, weights)
        key = kind, tuple(x.shape for x in arguments.tensors)
        if key not in self._known:
            if len(self._known) >= _MAX_KNOWN_CALLS:
                self._known.clear()
            tensors = [*arguments.tensors, *weights.values()]
            fitting = (v for v in self._variants if v.kind == kind and v.capture.covers(tensors))
            self._known[key] = next(fitting, None) or self._compile(kind, arguments)
        return self._known[key]

    def _compile(self, kind: tuple, arguments: Arguments) -> _Variant:
        if self._variants:
            shapes = [list(x.shape) for x in arguments.tensors]
            log.info("tracing %s again: no graph covers this call, with shapes %s", label_of(self._module), shapes)
        traced = (capture_dynamic if self._dynamic else capture)(self._module, arguments)
        self._variants.append(_Variant(kind, traced, CompiledGraph(traced.graph, self._where, self._pipeline)))
        return self._variants[-1]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._where.present()
        arguments, weights = _flatten(args, kwargs), weights_of(self._module)
        _, traced, compiled = self._variant(arguments, weights)
        tensors = [*arguments.tensors, *weights.values()]
        outputs = compiled(traced.constants + tensors, any(isinstance(x, DeviceTensor) for x in arguments.tensors))
        with torch.no_grad():
            for position, value in zip(traced.mutated, outputs):
                tensors[position].copy_(value)
        return internals.tree_unflatten(outputs[len(traced.mutated) :], traced.structure)

    def save(self, path: str | os.PathLike) -> None:
        """Writes the example's graph, with the weights as they are now, as a module for `iree-run-module`.

        Its function `main` takes the input tensors (positional ones, then the others in order of name), and
        gives the output tensors.
        """
        kind, traced, _ = self._variants[0]
        graph, weights = traced.graph, weights_of(self._module)
        if graph.draws or traced.mutated:
            raise EagerIREEError(
                f"{graph.label} draws random numbers or changes its inputs or buffers, which a saved module "
                "cannot do: call .eval() before compiling it"
            )
        if tuple((name, x.shape, x.dtype) for name, x in weights.items()) != kind[0]:
            raise EagerIREEError(f"the weights of {graph.label} have changed shape or dtype since it was compiled")
        held = dict(enumerate(traced.constants)) | dict(enumerate(weights.values(), len(graph.inputs) - len(weights)))
        with internals.unobserved():
            constants = {position: host_views.from_torch(unwrap(x.detach())) for position, x in held.items()}
        Path(path).write_bytes(
            graph.run_job("build_standalone", self._pipeline, self._where.target, constants, len(graph.results))
        )


def compile_module(
    module: Callable[..., Any],
    example_inputs: Any,
    *,
    device: DeviceLike = None,
    dynamic: bool = False,
    pipeline: Pipeline = "linalg",
    iree_flags: Iterable[str] | None = None,
    target: str | None = None,
) -> CompiledModule:
    """Compiles an `nn.Module`, a TorchScript module or a function as one IREE program, for inference.

    `example_inputs` is a tensor, a tuple or list of arguments, or a mapping of keyword arguments. With
    `dynamic`, one compile serves all the sizes that the module's code treats alike. `pipeline` is
    torch-mlir's ``linalg`` or ``tosa`` backend. The result reads the module's weights at each call, and
    gives wrapped tensors if an input is wrapped. `iree_flags` go to IREE's compiler.

    With a `target` such as ``cuda:sm_80``, ``vulkan`` or ``cpu:x86-64-v3``, or a `device` that names a GPU which this
    machine lacks, the result can be saved but not called.
    """
    check_pipeline(pipeline)
    if not callable(module):
        raise TypeError(f"compile_module takes a module or a function, not {type(module).__name__}")
    if isinstance(example_inputs, Mapping):
        example = _flatten((), example_inputs)
    else:
        example = _flatten(tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,), {})
    if device is not None and target is not None:
        raise ValueError("compile_module takes a device or a target, not both")
    if device is None:
        given = (*example.tensors, *weights_of(module).values())
        device = next((x._view.layout.device.backend for x in given if isinstance(x, DeviceTensor)), None)
    return CompiledModule(module, example, destination(device, target, iree_flags), bool(dynamic), pipeline)
