"""Every use of a private API of PyTorch's tracers. They take seconds to import, so only `tools.whole` does."""

import contextlib
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._export.converter import TS2EPConverter
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx.experimental import _config as fx_config

__all__ = ["aot_autograd", "make_boxed_func", "min_cut_rematerialization_partition"]


class _ToFx(TS2EPConverter):
    """Stops at the FX module, before the converter's own export ties sizes down."""

    def retrace_as_exported_program(self, gm: torch.fx.GraphModule, name_to_constant: dict[str, Any]) -> Any:
        self.module = gm
        return self

    @property
    def state_dict(self) -> dict[str, Any]:
        return self.name_to_param | self.name_to_buffer


def torchscript_to_fx(script: Any, args: tuple) -> torch.fx.GraphModule:
    converter = _ToFx(script, args)
    converter.convert()
    return converter.module


def sizes_may_be_one(may: bool) -> contextlib.AbstractContextManager:
    """Otherwise PyTorch assumes that no symbol is 1, and does not record where it relied on that."""
    return fx_config.patch(backed_size_oblivious=may)  # type: ignore[attr-defined]
