"""Work's arguments as they were before it ran, from which it can be run again and checked."""

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .. import ops
from ..compat import torch as internals
from ..compat.torch import Op
from ..config import options
from ..core.device import Device
from ..core.storage import Layout, Storage
from ..counters import counters
from ..dispatch import transfer
from ..dispatch.dispatcher import dispatch, signature_of
from ..dispatch.host import Mirror, is_strided_cpu
from ..dispatch.queue import queue
from ..dispatch.wrapper import new_tensor
from ..lowering.call import flatten, substitute
from ..tensor.enable import OpCall
from .comparison import Difference, Tolerances, compare

_NEIGHBOURS = 6
_REJECTIONS = (RuntimeError, IndexError, ValueError)
_NO_VALUES = frozenset(
    "empty empty_like empty_strided empty_permuted new_empty new_empty_strided set_ resize_ resize_as_ "
    "_local_scalar_dense _assert_async is_set_to is_same_size is_pinned".split()
)
# These read their forward op's scratch space, and PyTorch's kernels crash on any but their own.
_READ_SCRATCH = frozenset(("mkldnn_rnn_layer_backward",))
# How many leading results are specified. The rest are scratch space, or indices that ties leave open.
_SPECIFIED = dict.fromkeys("topk kthvalue median nanmedian mode _embedding_bag _embedding_bag_forward_only".split(), 1)
_SPECIFIED |= {"mkldnn_rnn_layer": 3, "_ctc_loss": 1}


@functools.cache
def computes(op: Op) -> bool:
    """Whether the op gives values that PyTorch would give again."""
    name = internals.base_name(op)
    skipped = name in _NO_VALUES | _READ_SCRATCH | ops.RANDOM | ops.VIEWS or torch.Tag.inplace_view in op.tags
    # Another library's op may not be safe to run twice.
    return op.namespace in ("aten", "prims") and not (skipped or op.is_view)


def can_repeat(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return is_strided_cpu(value) and not internals.is_zero_tensor(value)
    return not isinstance(value, torch.Generator)


def widened(value: Any) -> Any:
    """A floating-point or complex tensor or dtype, in double precision."""
    if isinstance(value, torch.dtype):
        return torch.complex128 if value.is_complex else torch.float64 if value.is_floating_point else value
    return value.to(widened(value.dtype)) if isinstance(value, torch.Tensor) else value


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """Inside, what is run again leaves `stats()` alone."""
    counts = counters.snapshot()
    try:
        yield
    finally:
        for name in ("ops", "launches", "compiles", "disk_hits"):
            setattr(counters, name, counts[name])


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


def copied(values: Any) -> Any:
    def show(data: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        tensor = like.new_empty(0).set_(data.untyped_storage(), like.storage_offset(), like.shape, like.stride())
        internals.set_lazy_flags(tensor, like.is_conj(), like.is_neg())
        return tensor

    return _rebuild(values, torch.clone, show)


class Finding(NamedTuple):
    """Output `number` is not as `expected`; or, if that is None, PyTorch refuses the work. `judge` compares another
    candidate for that output in the same way."""

    difference: Difference
    number: int | None
    expected: torch.Tensor
    judge: Callable[[torch.Tensor], Difference | None]


class Replay(abc.ABC):
    """Some work, with its arguments on the host. It may change them if it `writes`.

    Only its first `specified` outputs are checked, if that is set. Use it inside `internals.unobserved()`.
    """

    fused = False
    specified: int | None = None

    def __init__(self, name: str, device: Device, args: tuple, kwargs: dict[str, Any], writes: bool) -> None:
        self.name, self.device, self.args, self.kwargs, self._writes = name, device, args, kwargs, writes

    @abc.abstractmethod
    def _in_pytorch(self, args: Any, kwargs: dict[str, Any], wide: bool) -> list[Any]:
        """Its outputs. With `wide`, the arguments are in float64, and so must the arithmetic be."""

    def _on_device(self, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        raise NotImplementedError

    def run_in_pytorch(self, noise: torch.Generator | None = None, wide: bool = False) -> list[Any]:
        """With `noise`, each floating-point input is first moved by a few roundings."""
        args, kwargs = self.args, self.kwargs
        if self._writes or noise is not None:
            args, kwargs = copied((args, kwargs))
        for value in flatten((args, kwargs)) if noise is not None else ():
            if isinstance(value, torch.Tensor) and value.dtype.to_real() in (torch.float32, torch.float64):
                flat = transfer.flat_span(value)
                flat *= 1 + torch.empty_like(flat).normal_(0, 8 * torch.finfo(flat.dtype).eps, generator=noise)
        if wide:
            args, kwargs = substitute((args, kwargs), widened)
        return self._in_pytorch(args, kwargs, wide)

    def arguments_on_device(self) -> tuple[tuple, dict[str, Any]]:
        device = self.device

        def show(storage: Storage, like: torch.Tensor) -> torch.Tensor:
            return new_tensor(storage, Layout.like(device, like), int(like.storage_offset()))

        def hold(data: torch.Tensor) -> Storage:
            return Storage(len(data), device.upload(data))

        return _rebuild((self.args, self.kwargs), hold, show)

    def run_on_device(self) -> list[Any]:
        """Its outputs, once they have been computed."""
        with options(fuse=self.fused):
            outputs = self._on_device(*self.arguments_on_device())
            queue.finish()
        return outputs

    def check(self, actual: list[Any], tolerances: Tolerances) -> Finding | None:
        """Compares outputs, which are on the host, with PyTorch's. Gives the first that differs."""
        try:
            expected = self.run_in_pytorch()
        except _REJECTIONS as error:
            refusal = Difference(math.inf, f"it ran, but PyTorch raises: {error}")
            return Finding(refusal, None, torch.empty(0, device="cpu"), lambda _: refusal)

        def neighbours(number: int) -> Iterator[torch.Tensor]:
            noise = torch.Generator().manual_seed(0)
            with contextlib.suppress(*_REJECTIONS):  # Moved inputs can leave the op's domain.
                for _ in range(_NEIGHBOURS):
                    other = self.run_in_pytorch(noise)[number]
                    if other.shape == expected[number].shape:
                        yield other

        def exact(number: int) -> torch.Tensor | None:
            with contextlib.suppress(*_REJECTIONS):  # Not every op takes float64.
                found = self.run_in_pytorch(wide=True)[number]
                if isinstance(found, torch.Tensor) and found.shape == torch.as_tensor(expected[number]).shape:
                    return found
            return None

        def judge(number: int, got: torch.Tensor) -> Difference | None:
            want = torch.as_tensor(expected[number])
            return compare(got, want, *tolerances, lambda: neighbours(number), lambda: exact(number))

        for number, (got, want) in enumerate(zip(actual[: self.specified], expected)):
            if got is None or want is None or not can_repeat(want):
                continue  # A backward op may leave out, or work out, a gradient that was not asked for.
            if (difference := judge(number, torch.as_tensor(got))) is not None:
                return Finding(difference, number, torch.as_tensor(want), functools.partial(judge, number))
        return None


class Snapshot(Replay):
    """One call of an op."""

    def __init__(self, call: OpCall) -> None:
        self.op, self.signature = call.op, signature_of(call.op)
        arguments, writes = on_host((call.args, call.kwargs)), bool(self.signature.written)
        super().__init__(self.signature.name, call.device, *(copied(arguments) if writes else arguments), writes)  # type: ignore[call-arg]
        self._random_state = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in call.op.tags else None
        name = internals.base_name(call.op)
        self.specified = 1 if name == "sort" and not call.kwargs.get("stable") else _SPECIFIED.get(name)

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

    def _in_pytorch(self, args: Any, kwargs: dict[str, Any], wide: bool) -> list[Any]:
        return self._run(self.op, args, kwargs)

    def _on_device(self, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        return self._run(lambda *a, **k: dispatch(self.op, a, k, self.device), args, kwargs)
