"""`run --as-cuda`: makes what a script says of CUDA mean the `iree` device. It lasts for the rest of the process."""

import contextlib
import functools
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from ..accelerator import registration, torch_iree
from ..accelerator.indices import TYPE, index_of, is_ours
from ..backends.resolving import DeviceLike
from ..compat import torch as internals
from ..errors import EagerIREEError

_CUDA = re.compile(r"cuda(:\d+)?")
# `torch.cuda` gets these from `torch.iree`.
_SHARED = """
    Event Stream current_device current_stream default_stream device device_count empty_cache get_device_name
    get_rng_state get_rng_state_all init initial_seed is_bf16_supported manual_seed manual_seed_all max_memory_allocated
    max_memory_reserved memory_allocated memory_reserved memory_stats reset_accumulated_memory_stats
    reset_peak_memory_stats seed seed_all set_device set_rng_state set_rng_state_all set_stream stream synchronize
""".split()
_LEGACY_TYPES = "BFloat16 Bool Byte Char Double Float Half Int Long Short".split()
# Scripts choose their dtypes by it. This is the first with bfloat16.
_CAPABILITY = 8, 0
_LIBRARIES = re.compile(r"lib(c10_cuda|torch_cuda|cuda|cudart|cublas|nvrtc)\.so")
_ADVICE = "Under --as-cuda only PyTorch's own ops run: use the script's plain PyTorch path, if it has one."


def _translated(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace("cuda", TYPE) if _CUDA.fullmatch(value) else value
    return torch.device(TYPE, value.index) if isinstance(value, torch.device) and value.type == "cuda" else value


def _translating(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(_translated, args), **{name: _translated(value) for name, value in kwargs.items()})

    return call


def _for_the_script(ours: Callable[..., Any], usual: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch's own code is told the truth, or it would go on to use CUDA's libraries."""

    def call(*args: Any, **kwargs: Any) -> Any:
        is_pytorch = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] == "torch"
        return (usual if is_pytorch else ours)(*args, **kwargs)

    functools.update_wrapper(call, usual, updated=())
    internals.hide_from_dynamo(call)
    return call


class _Devices(torch.overrides.TorchFunctionMode):
    """Translates the devices that PyTorch's functions are given."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "device" in kwargs:
            kwargs = {**kwargs, "device": _translated(kwargs["device"])}
        if function is torch.device or function is torch.Tensor.to or function is internals.parse_to:
            args = [_translated(value) for value in args]
        if function is torch.Tensor.type and len(args) > 1 and (kind := _legacy_kind(args[1])):
            return _to_device(args[0]).to(getattr(torch, kind).dtype)
        return function(*args, **kwargs)


def _legacy_kind(value: object) -> str | None:
    """``FloatTensor`` for `torch.cuda.FloatTensor`, or for that name."""
    name = f"{value.__module__}.{value.__name__}" if isinstance(value, type) else str(value)
    return name.removeprefix("torch.cuda.") if name.startswith("torch.cuda.") else None


def _to_device(tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> torch.Tensor:
    wanted = torch.device(TYPE, index_of(_translated(device)))
    return tensor.to(wanted, non_blocking=non_blocking, **kwargs)


def _refusing(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise EagerIREEError(f"{what} needs a real CUDA device. {_ADVICE}")

    return refuse


def _memory_info(device: Any = None) -> tuple[int, int]:
    """IREE does not say how much memory a device has, so this is the host's."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(total - torch_iree.memory_allocated(device), 0), total


def _properties(device: Any = None) -> SimpleNamespace:
    major, minor = _CAPABILITY
    known = {"name": torch_iree.get_device_name(device), "total_memory": _memory_info(device)[1]}
    return SimpleNamespace(**known, major=major, minor=minor, multi_processor_count=torch.get_num_threads())


def _memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    now, peak = torch_iree.memory_allocated(device), torch_iree.max_memory_allocated(device)
    return f"{torch_iree.get_device_name(device)}: tensors hold {now:,} bytes, and have held {peak:,}"


def _on_one_device(parallel: torch.nn.DataParallel, *args: Any, **kwargs: Any) -> Any:
    """There is nothing to split a batch among."""
    args, kwargs = internals.tree_map_only(torch.Tensor, _to_device, (args, kwargs))
    return parallel.module(*args, **kwargs)


def _legacy_constructor(on_host: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda *args, device=None: _to_device(on_host(*args), device)


def _replace_module() -> None:
    ours: dict[str, Callable[..., Any]] = {name: getattr(torch_iree, name) for name in _SHARED}
    ours |= {"is_available": lambda: True, "is_initialized": lambda: True, "mem_get_info": _memory_info}
    ours |= {"get_device_properties": _properties, "get_device_capability": lambda device=None: _CAPABILITY}
    ours |= {"is_current_stream_capturing": lambda: False, "ipc_collect": lambda: None}
    ours["memory_summary"] = _memory_summary
    ours["reset_max_memory_allocated"] = torch_iree.reset_peak_memory_stats
    ours |= {name: _refusing("a CUDA graph") for name in ("CUDAGraph", "graph", "make_graphed_callables")}
    ours |= {f"{kind}Tensor": _legacy_constructor(getattr(torch, f"{kind}Tensor")) for kind in _LEGACY_TYPES}
    for name, function in ours.items():
        usual: Any = getattr(torch.cuda, name)
        replace: Any = _class_for_the_script if isinstance(usual, type) else _for_the_script
        for module in (torch.cuda, torch.cuda.random, torch.cuda.memory):
            if getattr(module, name, None) is usual:
                setattr(module, name, replace(_translating(function), usual))
    for name in ("range_push", "range_pop", "mark"):
        setattr(torch.cuda.nvtx, name, lambda *_: None)
    internals.replace_cuda_startup(_refusing("this call"))


def _class_for_the_script(make: Callable[..., Any], usual: type) -> type:
    """A class still, since annotations and `isinstance` name it."""

    class StandIn(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return make(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, usual)

        def __getattr__(cls, name: str) -> Any:
            return getattr(usual, name)

    return StandIn(usual.__name__, (), {"__module__": usual.__module__})


def _replace_the_rest() -> None:
    """What takes a device, and does not pass a function mode."""
    is_cuda = torch.Tensor.is_cuda.__get__  # type: ignore[attr-defined]
    torch.Tensor.is_cuda = property(_for_the_script(is_ours, is_cuda))  # type: ignore[assignment, misc]
    torch.Tensor.cuda = _to_device  # type: ignore[method-assign, assignment]
    torch.nn.DataParallel.forward = _on_one_device  # type: ignore[method-assign, assignment]
    torch.Generator = _class_for_the_script(_translating(torch.Generator), torch.Generator)  # type: ignore[misc, assignment]
    torch.autocast.__init__ = _translating(torch.autocast.__init__)  # type: ignore[method-assign]
    scaler = _translating(torch.amp.GradScaler.__init__)
    torch.amp.GradScaler.__init__ = lambda self, device=TYPE, *args, **kwargs: scaler(self, device, *args, **kwargs)  # type: ignore[method-assign]
    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        setattr(torch, name, _translating(functools.partial(_of_device, getattr(torch, name))))
    for module, name in ((torch.amp, "custom_fwd"), (torch.amp, "custom_bwd"), (torch.random, "fork_rng")):
        setattr(module, name, _translating(getattr(module, name)))

    def restore(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage | None:
        return storage.to(device=torch.device(_translated(location))) if _CUDA.fullmatch(location) else None

    torch.serialization.register_package(0, lambda storage: None, restore)  # type: ignore[arg-type]
    if torch.distributed.is_available():
        torch.distributed.init_process_group = _over_gloo(torch.distributed.init_process_group)


def _of_device(function: Callable[[str], Any], device_type: str = TYPE) -> Any:
    return function(device_type)


def _over_gloo(start: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(start)
    def start_over_gloo(backend: str | None = None, *args: Any, device_id: Any = None, **kwargs: Any) -> None:
        start("gloo" if backend is None or "nccl" in backend else backend, *args, **kwargs)

    return start_over_gloo


def _translate_everywhere() -> None:
    """A function mode is a thread's own, and is off during the call that it handles, as `backward` is."""

    def inside_mode(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with _Devices():
                return function(*args, **kwargs)

        return call

    def start(thread: threading.Thread, usual: Callable[[threading.Thread], None] = threading.Thread.start) -> None:
        thread.run = inside_mode(thread.run)  # type: ignore[method-assign]
        usual(thread)

    threading.Thread.start = start  # type: ignore[method-assign, assignment]
    internals.wrap_backward(inside_mode)


def _needs_cuda(error: BaseException) -> str | None:
    """What the script used that only CUDA can run, if that is the error's cause."""
    modules = {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)}
    modules.add(error.name or "" if isinstance(error, ImportError) else "")
    if any(name.partition(".")[0] == "triton" for name in modules):
        return "A Triton kernel"
    is_extension = "torch.utils.cpp_extension" in modules and "cuda" in str(error).lower()
    return "A CUDA extension" if is_extension or _LIBRARIES.search(str(error)) else None


def _explain_errors() -> None:
    """Libraries try such imports and go on without them, so an error is explained only once it ends the script."""
    usual = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, frames: Any) -> None:
        if (what := _needs_cuda(error)) is not None:
            error.add_note(f"eager_iree: {what} cannot run on an IREE device. {_ADVICE}")
        usual(kind, error, frames)

    sys.excepthook = show


@contextlib.contextmanager
def as_cuda(device: DeviceLike) -> Iterator[None]:
    """``cuda:0`` is `device`. Tensors that the script leaves on the CPU stay PyTorch's."""
    registration.start(device)
    _replace_module()
    _replace_the_rest()
    _translate_everywhere()
    _explain_errors()
    with _Devices():
        yield
