"""Run unmodified PyTorch code eagerly on IREE devices."""

from .backends.base import TensorMetaData, TorchMLIREagerBackend
from .backends.iree import EagerModeIREELinalgOnTensorsBackend
from .backends.reference import RefBackend
from .config import options
from .control import reset_stats, stats, synchronize
from .errors import CompileError, DeviceUnavailableError, EagerIREEError, FallbackWarning, UnsupportedOpError
from .runtime.devices import IREE_DEVICE_MAP
from .tensor.moves import unwrap, wrap
from .tensor.subclass import TorchMLIRTensor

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
    "options",
    "reset_stats",
    "stats",
    "synchronize",
    "unwrap",
    "wrap",
]
