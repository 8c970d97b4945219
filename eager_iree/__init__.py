"""Run unmodified PyTorch code eagerly on IREE devices."""

import importlib
from typing import TYPE_CHECKING, Any

from .version import __version__ as __version__  # First, since it checks the platform.

# isort: split
from .accelerator.registration import device
from .backends.base import TensorMetaData, TorchMLIREagerBackend
from .backends.drivers import IREE_DEVICE_MAP
from .backends.iree import EagerModeIREELinalgOnTensorsBackend
from .backends.reference import RefBackend
from .compiler import installed as _installed
from .config import options
from .control import reset_stats, stats, synchronize
from .errors import CompileError, DeviceUnavailableError, EagerIREEError, FallbackWarning, UnsupportedOpError
from .tensor.enable import enable
from .tensor.moves import unwrap, wrap
from .tensor.subclass import TorchMLIRTensor
from .tools.lockstep import lockstep

if TYPE_CHECKING:
    from .tools.whole.explanation import explain
    from .tools.whole.module import compile_module

# These need Dynamo and torch-mlir, which take seconds to import.
_LAZY = {"compile_module": ".tools.whole.module", "explain": ".tools.whole.explanation"}

__all__ = [
    "IREE_DEVICE_MAP",
    "CompileError",
    "DeviceUnavailableError",
    "EagerIREEError",
    "EagerModeIREELinalgOnTensorsBackend",
    "FallbackWarning",
    "RefBackend",
    "TensorMetaData",
    "TorchMLIREagerBackend",
    "TorchMLIRTensor",
    "UnsupportedOpError",
    "compile_module",
    "device",
    "enable",
    "explain",
    "lockstep",
    "options",
    "reset_stats",
    "stats",
    "synchronize",
    "unwrap",
    "wrap",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _installed.need_compilers(name)
    return getattr(importlib.import_module(_LAZY[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
