"""Every use of a private PyTorch API, so that a new release is checked in one place.

The exceptions are the imports of tracers in `tools/whole`, which take seconds and are made only there.
"""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch._ops import OpOverload as Op
from torch._ops import OpOverloadPacket as OpPacket
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

__all__ = ["Op", "OpPacket", "tree_flatten", "tree_map_only", "tree_unflatten"]

_Key = torch._C.DispatchKey

make_wrapper = torch.Tensor._make_wrapper_subclass
# Without this, C++ code that asks a wrapper for its memory gets a null pointer, and crashes.
refuse_pointer = torch._C._set_throw_on_mutable_data_ptr
no_torch_function = torch._C._disabled_torch_function_impl
default_torch_dispatch = torch._C._disabled_torch_dispatch_impl
increment_versions = torch._C._increment_version
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_zero_tensor = torch.Tensor._is_zerotensor
may_assign_data = torch._has_compatible_shallow_copy_type
get_data = torch._C.TensorBase.data.__get__  # type: ignore[attr-defined]
set_data = torch._C.TensorBase.data.__set__  # type: ignore[attr-defined]


def schema(op: Op) -> torch.FunctionSchema:
    return op._schema


def base_name(op: Op) -> str:
    """``add_`` for ``aten.add_.Tensor``."""
    return op._opname


def sibling(op: Op, name: str) -> OpPacket | None:
    return getattr(getattr(torch.ops, op.namespace), name, None)


def overloads(packet: OpPacket) -> list[Op]:
    return [getattr(packet, name) for name in packet.overloads()]


def _kernel(op: Op, *keys: Any) -> Callable[..., Any] | None:
    if torch._C._dispatch_has_kernel(op.name()):
        for key in keys:
            if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
                return functools.partial(op._op_dk, key)
    return None


def definition(op: Op) -> Callable[..., Any]:
    """The C++ definition of an op that autograd expands."""
    return functools.partial(op._op_dk, _Key.CompositeImplicitAutograd)


def expansion(op: Op) -> Callable[..., Any]:
    """The definition that autograd would use now. While a tracer runs, that may be one in Python."""
    in_python = torch._C._dispatch_tls_is_dispatch_key_included(_Key.PythonDispatcher)
    return op.decompose if in_python else definition(op)


def implicit_kernel(op: Op) -> Callable[..., Any] | None:
    """The C++ definition of `op` that autograd would have expanded, had it been on."""
    return None if _kernel(op, _Key.CPU) else _kernel(op, _Key.CompositeImplicitAutograd)


def tracks_its_views(op: Op) -> bool:
    return _kernel(op, _Key.ADInplaceOrView) is not None


def explicit_kernel(op: Op) -> Callable[..., Any] | None:
    """A C++ definition of `op` for all devices, in terms of other ops."""
    return _kernel(op, _Key.CompositeExplicitAutograd, _Key.CompositeExplicitAutogradNonFunctional)


class DispatchMode(TorchDispatchMode):
    """PyTorch's, except that its first op does not import Dynamo, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def python_kernel(op: Op) -> Callable[..., Any] | None:
    """The kernel that a library's op runs on the CPU, if that is written in Python."""
    for key in (_Key.CPU, _Key.CompositeExplicitAutograd, _Key.CompositeExplicitAutogradNonFunctional):
        if (kernel := _kernel(op, key)) is not None:
            return kernel if f"{op.name().replace('::', '/')}/{key.name}" in torch.library._impls else None
    return None


def decomposition(op: Op) -> Callable[..., Any] | None:
    from torch._decomp import decomposition_table

    return decomposition_table.get(op)


def prim_definition(op: Op) -> Callable[..., Any] | None:
    """One of the primitives that decompositions use, in terms of ATen's ops."""
    return getattr(op, "impl_aten", None)


def set_lazy_flags(tensor: torch.Tensor, conjugated: bool, negated: bool) -> None:
    torch._C._set_conj(tensor, conjugated)
    torch._C._set_neg(tensor, negated)


@functools.cache
def _anchor() -> torch.Tensor:
    return torch.empty(64, dtype=torch.uint8, device="cpu")


def hollow_storage(nbytes: int) -> torch.UntypedStorage:
    """A CPU storage that claims `nbytes` and has none. Only view ops may be run on it."""
    storage: Any = torch._C._construct_storage_from_data_pointer(_anchor().data_ptr(), torch.device("cpu"), nbytes)
    return storage


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides our own use of plain tensors from the user's modes, autocast and autograd."""
    from torch.utils._python_dispatch import _disable_current_modes

    with contextlib.ExitStack() as stack:
        if torch._C._len_torch_dispatch_stack():
            stack.enter_context(_disable_current_modes())
        stack.enter_context(torch._C._DisableFuncTorch())
        stack.enter_context(torch._C.DisableTorchFunction())
        stack.enter_context(torch._C._DisableAutocast())
        stack.enter_context(torch._C._AutoDispatchBelowAutograd())
        yield


def convolution_backend(x: Sequence[int], weight: Sequence[int], dtypes: Sequence[torch.dtype], *settings: Any) -> Any:
    """Which CPU kernel would convolve operands of these shapes. `settings` are `aten.convolution`'s, after the bias."""
    stride, padding, dilation, transposed, output_padding, groups = settings
    if len(x) == 3:  # PyTorch would add this dimension too, after copying the input.
        x, weight = (*x[:2], 1, x[2]), (*weight[:2], 1, weight[2])
        stride, padding, dilation, output_padding = [1, *stride], [0, *padding], [1, *dilation], [0, *output_padding]
    with unobserved():
        blanks = [torch.empty((), dtype=dtype, device="cpu").expand(shape) for shape, dtype in zip((x, weight), dtypes)]
        return torch._C._select_conv_backend(
            *blanks, None, stride, padding, dilation, transposed, output_padding, groups
        )


def module_tables(module: torch.nn.Module) -> Sequence[dict[str, Any]]:
    """A module's own parameters and buffers, by name."""
    return module._parameters, module._buffers


def reapply(module: torch.nn.Module) -> None:
    """Lets modules that cache their parameters, as RNNs do, look them up again."""
    for child in module.modules():
        if isinstance(child, torch.nn.RNNBase):
            child._init_flat_weights()


def move_hooks(source: torch.Tensor, target: torch.Tensor) -> None:
    """Gives `target` the gradient hooks of `source`, whose handles go on working."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if getattr(source, name):
            setattr(target, name, getattr(source, name))


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether `torch.func` or forward-mode autograd is following the tensor."""
    wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return wrapped or torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """True of subclasses whose values are not simply what their storage holds."""
    return type(tensor).__torch_dispatch__ is not default_torch_dispatch


def bypasses_subclasses() -> bool:
    """True while `torch.tensor` reads the items of a list, for which it turns `__torch_dispatch__` off."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(_Key.Python)


def tracking_views() -> contextlib.AbstractContextManager:
    """Inside `__torch_dispatch__`, lets views share their base's version counter, and writes advance it."""
    return torch._C._SetExcludeDispatchKeyGuard(_Key.ADInplaceOrView, False)


@contextlib.contextmanager
def resolving_lazy_views() -> Iterator[None]:
    """Inside `__torch_dispatch__`, lets ops see the conjugate and negative bits of their operands again."""
    allow = torch._C._SetExcludeDispatchKeyGuard
    with allow(_Key.Conjugate, False), allow(_Key.Negative, False):
        yield


# Where `is_profiling` looks: a namespace, and a name in it.
PROFILER_FLAG = vars(torch.autograd.profiler), "_is_profiler_enabled"
is_profiling = functools.partial(PROFILER_FLAG[0].get, PROFILER_FLAG[1])


def profiler_range(name: str) -> contextlib.AbstractContextManager:
    """Unlike `record_function`, this range is not itself an op that the user's modes would see."""
    return torch._C._profiler._RecordFunctionFast(name)


def is_faking() -> bool:
    """True while a tracer runs the program on fake tensors."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def newest_node_number() -> int:
    """The sequence number of the autograd node that this thread made last."""
    return torch._C._autograd._get_sequence_nr() - 1


def running_node_number() -> int | None:
    """The sequence number of the node whose backward is running, if one is."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def wait_for_collective(tensor: torch.Tensor) -> None:
    torch.ops._c10d_functional.wait_tensor(tensor)


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Stops `torch.compile` from compiling a function or what it calls, without importing Dynamo."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]


_modes, _function_mode = torch._C._len_torch_dispatch_stack, torch._C._is_torch_function_mode_enabled
_tracing, _profiling = torch._C._is_tracing, torch._C._autograd._profiler_enabled
_forward_ad, _transforms = torch.autograd.forward_ad, torch._C._are_functorch_transforms_active


def is_unobserved() -> bool:
    """Whether an op that needs no gradient would reach `__torch_dispatch__` with nothing else seeing it."""
    return not (
        _modes() or _function_mode() or _tracing() or _profiling() or _transforms() or _forward_ad._current_level >= 0
    )


def is_transforming() -> bool:
    """Whether `torch.func`, forward-mode autograd or `torch.jit.trace` may be following ops."""
    return bool(_transforms() or _forward_ad._current_level >= 0 or _tracing())


def dispatch_modes() -> list[Any]:
    return [torch._C._get_dispatch_stack_at(place) for place in range(_modes())]


def build_identity() -> tuple[object, ...]:
    """All that tells this build of PyTorch from another, for code that is compiled against it."""
    return str(torch.__version__), torch.version.git_version, torch.compiled_with_cxx11_abi()


def full_name(op: Op) -> tuple[str, str]:
    """The name and the overload's name under which PyTorch's dispatcher knows an op."""
    return op._schema.name, op._schema.overload_name


_deterministic, _onednn = torch._C._get_deterministic_algorithms, torch._C._get_mkldnn_enabled


def ambient_settings() -> tuple[torch.dtype, bool, bool, bool, bool, bool]:
    """The default dtype; whether algorithms must be deterministic, others only warn, and new memory is filled;
    whether oneDNN is on; and whether there are several threads. The public getters are too slow for every op."""
    strict = _deterministic()
    warns = strict and torch._C._get_deterministic_algorithms_warn_only()
    fills = strict and torch._C._get_deterministic_fill_uninitialized_memory()
    return torch.get_default_dtype(), strict, warns, fills, _onednn(), torch.get_num_threads() > 1


def intercept_autocast(library: torch.library.Library, op: Op, kernel: Callable[..., Any]) -> None:
    """Lets `kernel(usual, *args, **kwargs)` see the calls of `op` under CPU autocast. `usual` leaves autocast on."""

    def intercept(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return kernel(lambda: op.redispatch(keys.remove(_Key.AutocastCPU), *args, **kwargs), *args, **kwargs)

    library.impl(op, intercept, "AutocastCPU", with_keyset=True)


# A tensor's storage as C++ sees it, whatever its class says.
own_storage = torch._C.TensorBase.untyped_storage
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
without_any_functions = torch._C.DisableTorchFunction


def swap_memory(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    """PyTorch swaps only storages of one size, or with an empty one."""
    if not hasattr(first, "_swap_data_ptr_"):
        return _swap_fields(first, second)
    spare = torch.UntypedStorage(0)
    for a, b in ((first, spare), (first, second), (second, spare)):
        a._swap_data_ptr_(b)  # type: ignore[attr-defined]


def _swap_fields(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    """For the releases before `_swap_data_ptr_`, whose `c10::StorageImpl` has the fields that it swaps side by side,
    after a vtable and a reference count: the pointer (four words), the size, the flags and the allocator."""
    a, b = ((ctypes.c_uint64 * 7).from_address(storage._cdata + 16) for storage in (first, second))
    if (a[4], b[4]) != (first.nbytes(), second.nbytes()):
        raise RuntimeError(f"eager_iree does not know how torch {torch.__version__} lays out a storage")
    a[:], b[:] = list(b), list(a)


# How PyTorch's error starts when it refuses a pointer.
NO_POINTER = "Cannot access data pointer"


def refuse_any_pointer(tensor: torch.Tensor) -> None:
    """Extends `refuse_pointer` to pointers for reading. Only CUDA builds bind the setter of that flag, which follows
    the two that `refuse_pointer` sets in `c10::StorageImpl`."""
    storage = own_storage(tensor)
    flags = (ctypes.c_uint8 * 3).from_address(storage._cdata + 59)
    if flags[:] == [1, 1, 0]:
        flags[2] = 1


def is_tracing_ops() -> bool:
    """True while a tracer records ops, or runs them on fake tensors. Its modes come after all others."""
    keys = torch._C._TorchDispatchModeKey
    return is_faking() or torch._C._get_dispatch_mode(keys.PROXY) is not None


@contextlib.contextmanager
def without_modes(kind: type) -> Iterator[None]:
    """Takes the dispatch modes and function modes of one class off their stacks."""
    C = torch._C
    stacks = (
        (C._len_torch_dispatch_stack, lambda: C._pop_torch_dispatch_stack(None), C._push_on_torch_dispatch_stack),
        (C._len_torch_function_stack, C._pop_torch_function_stack, C._push_on_torch_function_stack),
    )

    def refill(stack: Any, choose: Callable[[list[Any]], list[Any]]) -> list[Any]:
        length, pop, push = stack
        found = [pop() for _ in range(length())][::-1]
        for mode in choose(found):
            push(mode)
        return found

    with contextlib.ExitStack() as undo:
        for stack in stacks:
            before = refill(stack, lambda modes: [mode for mode in modes if not isinstance(mode, kind)])
            undo.callback(refill, stack, functools.partial(lambda kept, _: kept, before))
        yield


def beneath_transforms(tensor: torch.Tensor) -> torch.Tensor:
    """What `torch.func` has wrapped. A batch stays as it is, since it has no one value."""
    functorch = torch._C._functorch
    while _transforms() and functorch.is_functorch_wrapped_tensor(tensor) and not functorch.is_batchedtensor(tensor):
        if functorch.is_functionaltensor(tensor):
            torch._sync(tensor)
        tensor = functorch.get_unwrapped(tensor)
    return tensor


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """How a tensor of a subclass comes to be an instance of `Parameter`."""
    tensor._is_param = True  # type: ignore[attr-defined]


def has_parts(tensor: torch.Tensor) -> bool:
    return torch.utils._python_dispatch.is_traceable_wrapper_subclass(tensor)


def parts_of(tensor: Any) -> dict[str, torch.Tensor]:
    parts = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    return {name: part for name, part in parts.items() if isinstance(part, torch.Tensor)}


def with_parts(tensor: Any, parts: dict[str, torch.Tensor]) -> torch.Tensor:
    names, context = tensor.__tensor_flatten__()
    inner = {name: getattr(tensor, name) for name in names} | parts
    return type(tensor).__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())


def is_seen_elsewhere(memory: Any) -> bool:
    """Whether writes reach another process or a file. `is_shared` is true of a file's private mapping too."""
    try:
        return memory.is_shared() and (memory._get_filename() is not None or memory._get_shared_fd() >= 0)
    except RuntimeError:  # It is shared by name, and has no descriptor.
        return True


def is_held_only_by_python(tensor: torch.Tensor) -> bool:
    """False if a view, a graph or other C++ code refers to it."""
    return tensor._use_count() == 1  # type: ignore[attr-defined]


def storage_users(tensor: torch.Tensor) -> int:
    """A count that rises with each tensor on this one's storage."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def exchange(first: torch.Tensor, second: torch.Tensor) -> None:
    """Each object becomes the other tensor. Unlike `swap_tensors`, it does not mind weak references."""
    torch._C._swap_tensor_impl(first, second)
    first.__class__, second.__class__ = second.__class__, first.__class__
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__


def tensor_text(values: torch.Tensor, name: str, original: torch.Tensor, contents: str | None) -> str:
    """What PyTorch would print for a tensor of the class `name`, with these values and `original`'s history."""
    from torch._tensor_str import _add_suffixes

    shown = values if name == "tensor" else torch._C.TensorBase.as_subclass(values, _class_named(name))
    text = torch.Tensor.__repr__(shown, tensor_contents=contents)  # type: ignore[call-arg]
    if original.grad_fn is not None:
        node = type(original.grad_fn).__name__
        suffix = f"grad_fn=<{original.grad_fn.name().rpartition('::')[2] if node == 'CppFunction' else node}>"
    elif original.requires_grad:
        suffix = "requires_grad=True"
    else:
        return text
    return _add_suffixes(text[:-1], [suffix], len(name) + 1, force_newline=False)


@functools.cache
def _class_named(name: str) -> type[torch.Tensor]:
    return type(name, (torch.Tensor,), {"__torch_function__": no_torch_function})


def op_named(name: str, overload: str) -> Op:
    """The inverse of `full_name`."""
    namespace, _, base = name.partition("::")
    return getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")


def has_cpu_kernel(op: Op) -> bool:
    return _kernel(op, _Key.CPU) is not None


def is_dense_and_plain(tensor: torch.Tensor) -> bool:
    """Whether it is strided, and no subclass or transform stands between it and its memory."""
    is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return is_dense and not (has_own_dispatch(tensor) or torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def custom_device_type() -> str | None:
    """The name of the one device type that may be registered from outside PyTorch, if one has been."""
    name = torch._C._get_privateuse1_backend_name()
    return None if name == "privateuseone" else name


def name_custom_device(name: str, module: ModuleType) -> None:
    torch.utils.rename_privateuse1_backend(name)
    torch._register_device_module(name, module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)


def ops_under_cuda_autocast() -> list[Op]:
    names = [name.partition(".") for name in torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")]
    return [op_named(name, overload) for name, _, overload in names if name.startswith("aten::")]


def without_device_autocast() -> contextlib.AbstractContextManager:
    return torch._C._SetExcludeDispatchKeyGuard(_Key.AutocastPrivateUse1, True)  # type: ignore[attr-defined]


class _CallersEngine(torch._C._ImperativeEngine):
    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return super().run_backward(*args, **kwargs)


def keep_backward_on_its_thread() -> None:
    """Makes backward run on the thread that calls it, for every device, as it does for the CPU.

    The engine counts the devices once, on the first backward, and starts a thread for each. So it has none for a
    device that is registered later, and once it has started any it refuses to run in a forked child.
    """

    def first_backward() -> None:
        torch.ones((), requires_grad=True).backward()

    thread = threading.Thread(target=first_backward)  # It has none of the caller's modes.
    thread.start()
    thread.join()
    hide_from_dynamo(_CallersEngine.run_backward)
    torch.autograd.Variable._execution_engine = _CallersEngine()


def print_from_host(applies: Callable[[torch.Tensor], bool]) -> None:
    """Makes PyTorch format these tensors from one copy, rather than with a dozen ops on their device."""
    usual = torch._tensor_str._tensor_str

    def format_values(tensor: torch.Tensor, indent: int) -> str:
        return usual(tensor.cpu() if applies(tensor) else tensor, indent)

    torch._tensor_str._tensor_str = format_values  # type: ignore[assignment]


def wrap_backward(wrapper: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Puts a wrapper around every backward pass. It comes after `keep_backward_on_its_thread`."""
    _CallersEngine.run_backward = wrapper(_CallersEngine.run_backward)  # type: ignore[method-assign]


def divert_inductor(applies: Callable[[torch.fx.GraphModule], bool], backend: str) -> None:
    """Makes plain `torch.compile` use another backend for the graphs to which this applies."""
    wrapper = torch._TorchCompileInductorWrapper
    usual = wrapper.__call__

    def compile_graph(self: Any, graph: Any, inputs: list[Any], **kwargs: Any) -> Any:
        if applies(graph):
            return torch._dynamo.lookup_backend(backend)(graph, inputs)
        return usual(self, graph, inputs, **kwargs)

    wrapper.__call__ = compile_graph  # type: ignore[method-assign, assignment]


# What `Module.to` reads its arguments with.
parse_to = torch._C._nn._parse_to


def replace_cuda_startup(replacement: Callable[[], None]) -> None:
    """PyTorch calls it before any use of a CUDA device."""
    torch.cuda._lazy_init = replacement
