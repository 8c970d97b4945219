"""A call's arguments as they were before it ran, from which it can be run again."""

from collections.abc import Callable
from typing import Any

import torch

from ..compat import torch as internals
from ..core.storage import Layout, Storage
from ..dispatch import transfer
from ..dispatch.dispatcher import dispatch, signature_of
from ..dispatch.host import Mirror
from ..dispatch.queue import queue
from ..dispatch.wrapper import new_tensor
from ..lowering.call import flatten, substitute
from ..tensor.enable import OpCall


def on_host(values: Any) -> Any:
    """Device tensors replaced by host copies that share memory as they do."""
    queue.finish()
    return Mirror(values).on_host(values)


def _rebuild(values: Any, hold: Callable[[torch.Tensor], Any], show: Callable[[Any, torch.Tensor], Any]) -> Any:
    """Copies each storage once, with `hold`, and puts each tensor on its copy, with `show`."""
    held: dict[int, Any] = {}

    def rebuild(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        storage = value.untyped_storage()
        if id(storage) not in held:
            held[id(storage)] = hold(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage))
        return show(held[id(storage)], value)

    return substitute(values, rebuild)


def _copied(values: Any) -> Any:
    def show(data: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        tensor = like.new_empty(0).set_(data.untyped_storage(), like.storage_offset(), like.shape, like.stride())
        internals.set_lazy_flags(tensor, like.is_conj(), like.is_neg())
        return tensor

    return _rebuild(values, torch.clone, show)


class Snapshot:
    """Use it inside `internals.unobserved()`."""

    def __init__(self, call: OpCall) -> None:
        self.call, self.signature = call, signature_of(call.op)
        arguments = on_host((call.args, call.kwargs))
        self.args, self.kwargs = _copied(arguments) if self.signature.written else arguments
        self._random_state = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in call.op.tags else None

    def outputs(self, results: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        """What a call returned, and then what else it wrote."""
        returned = flatten(results) if self.signature.returns else []
        others = [name for name in self.signature.written if not returned or name not in self.signature.targets]
        return returned + self.signature.arguments(others, args, kwargs)

    def _run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> list[Any]:
        with torch.random.fork_rng(devices=[], enabled=self._random_state is not None):
            if self._random_state is not None:
                torch.set_rng_state(self._random_state)
            return self.outputs(function(*args, **kwargs), args, kwargs)

    def run_in_pytorch(self, noise: torch.Generator | None = None) -> list[Any]:
        """With `noise`, each floating-point input is first moved by a few roundings."""
        args, kwargs = self.args, self.kwargs
        if self.signature.written or noise is not None:
            args, kwargs = _copied((args, kwargs))
        for value in flatten((args, kwargs)) if noise is not None else ():
            if isinstance(value, torch.Tensor) and value.dtype in (torch.float32, torch.float64):
                flat = transfer.flat_span(value)
                flat *= 1 + torch.empty_like(flat).normal_(0, 8 * torch.finfo(flat.dtype).eps, generator=noise)
        return self._run(self.call.op, args, kwargs)

    def run_on_device(self) -> list[Any]:
        device = self.call.device

        def show(storage: Storage, like: torch.Tensor) -> torch.Tensor:
            return new_tensor(storage, Layout.like(device, like), int(like.storage_offset()))

        def hold(data: torch.Tensor) -> Storage:
            return Storage(len(data), device.upload(data))

        args, kwargs = _rebuild((self.args, self.kwargs), hold, show)
        return self._run(lambda *a, **k: dispatch(self.call.op, a, k, device), args, kwargs)
