"""What the core asks of a backend."""

import abc
import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ..core import strides as st
from ..core.spec import Spec
from ..kernels.importer import to_torch_dialect


@dataclasses.dataclass(frozen=True, kw_only=True)
class TensorMetaData:
    """What PyTorch must know of a device array to stand for it. Strides default to row-major."""

    size: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool = False
    strides: tuple[int, ...] | None = None
    storage_offset: int = 0
    layout: torch.layout = torch.strided
    device: torch.device = torch.device("cpu")  # noqa: RUF009

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", tuple(self.size))
        object.__setattr__(self, "strides", st.dense(self.size) if self.strides is None else tuple(self.strides))


class ImportedModule:
    """A kernel to compile. `str()` gives it in the torch dialect, and nothing is imported before that.

    `name` is the op that first needed the kernel; other ops may share it. A backend sets `from_disk`
    if it found the kernel built, and `stats()` then counts a disk hit rather than a compile.
    """

    def __init__(self, spec: Spec, name: str) -> None:
        self.spec = spec
        self.name = name
        self.from_disk = False

    @property
    def key(self) -> str:
        return hashlib.sha256(repr(self.spec).encode()).hexdigest()

    @property
    def written(self) -> list[int]:
        """Which of the callable's storages it writes."""
        return self.spec.written

    def __str__(self) -> str:
        return to_torch_dialect(self.spec, self.name)

    def __getattr__(self, name: str) -> NoReturn:
        advice = ""
        if name in ("operation", "context", "body", "dump", "_CAPIPtr"):
            advice = (
                ": on the tuned lowering `compile` gets a handle of a kernel, not an MLIR module. "
                'Set `lowering = "upstream"` in the backend\'s class to get a torch_mlir.ir.Module'
            )
        raise AttributeError(f"ImportedModule has no attribute {name!r}{advice}")


class TorchMLIREagerBackend(abc.ABC):
    """Compiles kernels and moves data. These five methods are all that a backend needs.

    `lowering` is ``"tuned"`` or ``"upstream"``, and decides what `compile` gets.
    """

    lowering: str = "tuned"

    @abc.abstractmethod
    def compile(self, imported_module: Any) -> Callable[..., Any]:
        """Returns the function that runs a kernel. It is called once per distinct kernel, and it or the function may
        raise `CompileError`.

        On the upstream lowering it gets a `torch_mlir.ir.Module`, its own to change, with one function `main` in the
        torch dialect. It returns a function of that one's arguments as device arrays, which gives one device array
        or a sequence of them.

        On the tuned lowering it gets an `ImportedModule`, and returns `kernel(*storages, *scalars)`, which returns the
        storages that it wrote, in order. Storages are flat device arrays, one per `imported_module.spec.bindings`,
        whose bytes are to be read as that binding's dtype. The kernel may write in place or return copies.
        """

    @abc.abstractmethod
    def get_torch_metadata(self, tensor: Any, kwargs: dict[str, Any]) -> TensorMetaData:
        """Describes a device array. `kwargs` may hold `requires_grad`."""

    @abc.abstractmethod
    def transfer_from_torch_to_device(self, tensor: torch.Tensor) -> Any:
        """A device array with a copy of the tensor's values."""

    @abc.abstractmethod
    def transfer_from_device_to_torch(self, tensor: Any) -> torch.Tensor:
        """A new CPU tensor with the array's values."""

    @abc.abstractmethod
    def copy_into(self, dst: Any, src: Any) -> None:
        """Overwrites one device array with another of the same shape and dtype."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def __deepcopy__(self, memo: dict) -> "TorchMLIREagerBackend":
        return self
