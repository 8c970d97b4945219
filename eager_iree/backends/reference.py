"""A backend without IREE, to tell torch-mlir's faults from IREE's."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..compiler.pool import pool
from ..compiler.worker import Failure
from ..core.source import AtenSource
from ..kernels.importer import SCALAR, levels
from . import host_views
from .adapter import source_of
from .base import ImportedModule, TensorMetaData, TorchMLIREagerBackend


class RefBackend(TorchMLIREagerBackend):
    """Runs each kernel as plain loops, by torch-mlir's reference lowering and MLIR's execution engine.

    It shares the op rules and both torch-mlir pipelines with the IREE backend, and nothing after them.
    Its arrays are NumPy's. It is slow, and keeps no kernels on disk. A subclass may set `lowering` to ``"upstream"``.
    """

    def compile(self, imported_module: Any) -> Callable[..., Any]:
        if not isinstance(imported_module, ImportedModule):
            return reference_function(*source_of(imported_module))
        spec, label = imported_module.spec, f"The reference kernel for {imported_module.name}"
        lowered = _in_worker(label, "reference_jobs.lower", str(imported_module))
        rank, level = spec.operand_rank, levels(spec)
        result_types = [
            (0 if level[node] == SCALAR else rank, host_views.element_type(spec.nodes[node].dtype))
            for node in spec.results
        ]

        def kernel(*arguments: Any) -> list[np.ndarray]:
            launch = host_views.HostLaunch(spec, arguments)
            operands = list(launch.operands().values())
            return launch.store(_in_worker(label, "reference_jobs.execute", lowered, operands, result_types))

        return kernel

    def get_torch_metadata(self, tensor: np.ndarray, kwargs: dict[str, Any]) -> TensorMetaData:
        dtype = host_views.torch_dtype(tensor)
        return TensorMetaData(size=tensor.shape, dtype=dtype, requires_grad=kwargs.get("requires_grad", False))

    def transfer_from_torch_to_device(self, tensor: torch.Tensor) -> np.ndarray:
        return host_views.from_torch(tensor)

    def transfer_from_device_to_torch(self, tensor: np.ndarray) -> torch.Tensor:
        return host_views.to_torch(tensor)

    def copy_into(self, dst: np.ndarray, src: np.ndarray) -> None:
        np.copyto(dst, src, casting="no")


def reference_function(source: AtenSource, name: str) -> Callable[..., list[np.ndarray]]:
    """An upstream module's linalg as plain loops. Integer results come back signed, and have the right bytes."""
    label = f"The reference module for {name}"
    lowered, results = _in_worker(label, "reference_jobs.lower_module", source)
    types = [
        (rank, host_views.element_type(f"s{kind}" if kind[0] == "i" and kind != "i1" else kind))
        for rank, kind in results
    ]
    return lambda *arrays: _in_worker(label, "reference_jobs.execute", lowered, arrays, types, "main")


def _in_worker(label: str, job: str, *arguments: object) -> Any:
    try:
        return pool.run(job, *arguments)
    except Failure as failure:
        raise failure.as_error(label) from None
