"""Every use of a private name of torch-mlir's importer. It takes most of a second to import."""

import functools
from typing import Any, NamedTuple

import torch
from torch_mlir import ir
from torch_mlir.dialects import torch as torch_dialect
from torch_mlir.extras.fx_importer import ContextCache, FxImporter


class TensorType(NamedTuple):
    """What stands for a fake tensor in a node's metadata. A size of None is dynamic."""

    shape: tuple[int | None, ...]
    dtype: torch.dtype


class _Types(ContextCache):
    def value_info_to_type(self, val: Any, **options: Any) -> ir.Type:
        if type(val) is TensorType:
            return self.get_vtensor_type(["?" if size is None else size for size in val.shape], val.dtype)
        return super().value_info_to_type(val, **options)


def new_context() -> ir.Context:
    context = ir.Context()
    context.enable_multithreading(False)
    torch_dialect.register_dialect(context)
    return context


# For single ops, where a new context would cost more than the import. Its users hold the core's lock.
shared_context = functools.cache(new_context)


def new_importer(context: ir.Context) -> FxImporter:
    """It takes a `TensorType` wherever it takes a fake tensor, whose making would import Dynamo."""
    importer = FxImporter(context=context)
    importer._cc = _Types(context, py_attr_tracker=importer._py_attr_tracker)
    return importer
