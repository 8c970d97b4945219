"""Worker jobs for torch-mlir's reference lowering. Kernels run here too, so that a bad one kills only a worker."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch_mlir import ir
from torch_mlir.execution_engine import ExecutionEngine

from ..core.source import AtenSource
from . import stock_jobs, toolchain

BUFFERIZE = (
    "func.func(refback-generalize-tensor-pad,refback-generalize-tensor-concat,tm-tensor-bufferize),"
    "one-shot-bufferize{copy-before-write bufferize-function-boundaries "
    "function-boundary-type-conversion=identity-layout-map},"
    "refback-mlprogram-bufferize,canonicalize,buffer-deallocation-pipeline,convert-bufferization-to-memref"
)
_TO_LLVM = (
    "func.func(llvm-request-c-wrappers,tm-tensor-to-loops,refback-munge-memref-copy,convert-linalg-to-loops,"
    "refback-expand-ops-for-llvm,arith-expand{include-bf16},convert-math-to-llvm),"
    "convert-math-to-libm,expand-strided-metadata,lower-affine,convert-scf-to-cf,convert-to-llvm,"
    "reconcile-unrealized-casts"
)


def lower(announce: toolchain.Announce, source: str) -> str:
    """A kernel in the torch dialect, as LLVM-dialect loops."""
    module = toolchain.run_passes(toolchain.lower_to_linalg(source, announce), BUFFERIZE, "bufferization", announce)
    return str(toolchain.run_passes(module, _TO_LLVM, "LLVM lowering", announce))


def lower_module(announce: toolchain.Announce, source: AtenSource) -> tuple[str, list[tuple[int, str]]]:
    """An upstream module's linalg as LLVM-dialect loops, and each result's rank and element type."""
    module = stock_jobs.lower(announce, source, "linalg")
    function = next(op for op in module.body.operations if op.operation.name == "func.func")
    results = [(x.rank, str(x.element_type)) for x in ir.TypeAttr(function.attributes["function_type"]).value.results]
    module = toolchain.run_passes(module, BUFFERIZE, "bufferization", announce)
    return str(toolchain.run_passes(module, _TO_LLVM, "LLVM lowering", announce)), results


@functools.lru_cache(maxsize=512)
def _engine(source: str) -> ExecutionEngine:
    return ExecutionEngine(ir.Module.parse(source, ir.Context()), opt_level=0)


def _argument(array: np.ndarray | float) -> Any:
    """A number as it is, or a pointer to a memref: two pointers, an offset, its sizes and its strides."""
    if not isinstance(array, np.ndarray):
        return ctypes.c_double(array) if isinstance(array, float) else ctypes.c_int64(array)
    strides = [int(np.prod(array.shape[dim + 1 :])) for dim in range(array.ndim)]
    words = [array.ctypes.data, array.ctypes.data, 0, *array.shape, *strides]
    return ctypes.pointer((ctypes.c_int64 * len(words))(*words))


def execute(
    announce: toolchain.Announce,
    source: str,
    operands: Sequence[np.ndarray],
    result_types: Sequence[tuple[int, np.dtype]],
    function: str = "kernel",
) -> list[np.ndarray]:
    """Runs what `lower` gave. `result_types` holds each result's rank and dtype."""
    announce("the execution engine", "", "")
    operands = [np.asarray(x, order="C") if isinstance(x, np.ndarray | np.generic) else x for x in operands]
    returned = (ctypes.c_int64 * sum(3 + 2 * rank for rank, _ in result_types))()
    arguments = [ctypes.pointer(returned), *map(_argument, operands)]
    _engine(source).invoke(function, *map(ctypes.pointer, arguments))
    words, results, owned = iter(returned), [], set()
    for rank, dtype in result_types:
        allocated, aligned, offset, *layout = (next(words) for _ in range(3 + 2 * rank))
        data = ctypes.string_at(aligned + offset * dtype.itemsize, int(np.prod(layout[:rank])) * dtype.itemsize)
        # Only the lowest bit of an i1 is defined.
        flat = np.frombuffer(data, np.uint8) & 1 != 0 if dtype == np.bool_ else np.frombuffer(data, dtype)
        results.append(flat.reshape(layout[:rank]))
        owned.add(allocated)
    # The caller owns the results' buffers, and a value that is stored twice is returned twice.
    for allocated in owned:
        ctypes.CDLL(None).free(ctypes.c_void_p(allocated))
    return results
