"""Lets safetensors load onto the device. Its list of devices is closed, yet libraries pass it the accelerator."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, Self

import torch

from .indices import TYPE


class _MovingReader:
    """A file that is open for the CPU, and whose tensors are then moved."""

    def __init__(self, reader: Any, device: torch.device) -> None:
        self._reader, self._device = reader, device

    def __enter__(self) -> Self:
        self._reader.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._reader.__exit__(*error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)

    def get_tensor(self, name: str) -> torch.Tensor:
        return self._reader.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: tensor.to(self._device) for name, tensor in self._reader.get_tensors().items()}


def _open(usual: Callable[..., Any], filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
    if str(device).partition(":")[0] != TYPE:
        return usual(filename, framework, device, **options)
    return _MovingReader(usual(filename, framework, "cpu", **options), torch.device(device))


def register() -> None:
    """It serves `load_file` and `load_model`."""
    if importlib.util.find_spec("safetensors") is not None:
        module: Any = importlib.import_module("safetensors.torch")
        module.safe_open = functools.partial(_open, module.safe_open)
