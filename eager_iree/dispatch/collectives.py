"""`torch.distributed` on device tensors. They travel through host copies, so any CPU backend serves."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .. import interrupts
from ..compat import torch as internals
from ..core.device import Device
from ..lowering.call import Signature, flatten
from . import host
from .queue import queue
from .scan import first_device
from .wrapper import DeviceTensor, new_tensor

# PyTorch holds only the C++ half of a `Work` that is written in Python.
_unfinished: set["_Receive"] = set()


class _Receive(dist.Work):
    """A receive cannot block when it is posted: its peer may be posting one too, before it sends."""

    def __init__(self, work: dist.Work, write_back: Callable[[], None]) -> None:
        super().__init__()
        self._work, self._write_back = work, write_back
        _unfinished.add(self)

    @interrupts.held
    def wait(self, *args: Any, **kwargs: Any) -> bool:
        if self in _unfinished:
            interrupts.interruptible(lambda: self._work.wait(*args, **kwargs))
            _unfinished.discard(self)
            queue.finish()
            with internals.unobserved():
                self._write_back()
        return True

    def is_completed(self) -> bool:
        return self not in _unfinished or (self._work.is_completed() and self.wait())

    def _source_rank(self) -> int:
        return self._work._source_rank()


def run_in_group(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], device: Device | None) -> Any:
    """An op of `c10d`, which fills its first argument and returns a `Work` last. Collectives finish at once."""
    name = internals.base_name(signature.op)
    queue.finish()
    with internals.unobserved():
        mirror = host.Mirror((args, kwargs))
        results = signature.op(*mirror.on_host(args), **mirror.on_host(kwargs))
        if name == "send":
            return results
        handle, filled = results[-1] if isinstance(results, tuple) else results, flatten(args[0])
        if name.startswith("recv"):
            return _Receive(dist.Work.unbox(handle), lambda: mirror.write_back(filled)).boxed()
        if handle is not None:
            dist.Work.unbox(handle).wait()
        mirror.write_back(filled)
        return mirror.on_device(first_device(args, device), results, (args, kwargs))


def run_functional(signature: Signature, args: Sequence[Any], kwargs: dict[str, Any], device: Device | None) -> Any:
    """A functional collective, whose results are not valid until they have been waited for."""
    tensors = [x for x in flatten(args) if isinstance(x, DeviceTensor)]
    if not tensors:
        return signature.op(*args, **kwargs)
    if internals.base_name(signature.op) == "wait_tensor":
        return args[0]
    if internals.base_name(signature.op) == "_wrap_tensor_autograd":  # It stands for a result that is still to come.
        return new_tensor(*args[0]._view)

    def wait(results: Any) -> None:
        for result in flatten(results):
            if isinstance(result, torch.Tensor):
                internals.wait_for_collective(result)

    queue.finish()
    return host.run_on_host(signature, tensors[0]._view.layout.device, args, kwargs, on_success=wait)
