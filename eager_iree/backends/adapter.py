"""The core's `Device` over a backend's five methods."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from .. import interrupts, locks
from ..compat import torch as internals
from ..config import log
from ..core.device import Array, Capabilities, Kernel, Launcher, Runner
from ..core.program import Program
from ..core.spec import Number, Spec
from ..core.storage import usable
from ..counters import counters
from ..kernels import table
from ..runtime.runner import ProgramRunner
from .base import ImportedModule, TorchMLIREagerBackend


class CallableKernel:
    """What a backend's `compile` returned, as a `Kernel`."""

    def __init__(self, source: Spec, function: Callable[..., Array]) -> None:
        self.source, self._function = source, function

    def ready(self) -> bool:
        return True

    def wait(self) -> None:
        pass

    def bind(self, scalars: Sequence[Number]) -> Launcher:
        def launch(arrays: Sequence[Array]) -> Sequence[Array]:
            results = self._function(*map(usable, arrays), *scalars)
            return results if isinstance(results, list | tuple) else [results]

        return launch


class AdaptedDevice:
    """It moves whole arrays, since the five methods reach no part of one."""

    def __init__(self, backend: TorchMLIREagerBackend) -> None:
        self.backend = backend
        self.memory: object = self
        self.capabilities = Capabilities(table.kinds(None))
        self.kernels: dict[Spec, Kernel] = {}

    def load(self, program: Program) -> Runner:
        runner = ProgramRunner(program, self, self._kernel)
        runner.ready()
        return runner

    def _kernel(self, source: Spec, name: str) -> Kernel:
        with locks.core:
            if source not in self.kernels:
                module = ImportedModule(source, name)
                self.kernels[source] = self._compile(module)
                counters.disk_hits += module.from_disk
                counters.compiles += not module.from_disk
                if not module.from_disk:
                    log.info("compiling for %s, as no cached kernel is:\n%s", name, source)
            return self.kernels[source]

    def _compile(self, module: ImportedModule) -> Kernel:
        return CallableKernel(module.spec, interrupts.interruptible(lambda: self.backend.compile(module)))

    def allocator(self, length: int, dtype: torch.dtype) -> Callable[[], Array]:
        def allocate() -> Array:
            with internals.unobserved():
                return self.backend.transfer_from_torch_to_device(torch.zeros(length, dtype=dtype, device="cpu"))

        return allocate

    def upload(self, flat: torch.Tensor) -> Array:
        counters.bytes_to_device += flat.nbytes
        return self.backend.transfer_from_torch_to_device(flat)

    def borrow(self, flat: torch.Tensor) -> Array | None:
        return None

    def _bytes(self, array: Array) -> torch.Tensor:
        values = self.backend.transfer_from_device_to_torch(array)
        counters.bytes_to_host += values.nbytes
        return values.contiguous().as_strided((values.numel(),), (1,)).view(torch.uint8)

    def download(self, array: Array, start: int, stop: int) -> torch.Tensor:
        return self._bytes(array)[start:stop].clone()

    def overwrite(self, array: Array, start: int, data: torch.Tensor) -> None:
        whole = self._bytes(array)
        whole[start : start + len(data)] = data
        self.backend.copy_into(array, self.upload(whole.view(self.backend.get_torch_metadata(array, {}).dtype)))

    def is_set(self, flag: Array) -> bool:
        with internals.unobserved():
            return bool(self.download(flag, 0, 4).any())

    def shaped(self, array: Array, shape: tuple[int, ...], dtype: torch.dtype) -> Array | None:
        return None

    def host_memory(self, array: Array) -> np.ndarray | None:
        return None

    def synchronize(self) -> None:
        pass
