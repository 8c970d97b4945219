"""Wraps kernels in an IREE module: one executable, and host functions that launch each kernel.

For a kernel `k`, `record_k(commands, storages..., scalars, groups)` adds its dispatch to a command
buffer. It takes raw buffers, so a launch allocates nothing. On `local-sync`, the command buffer of
`open_inline()` runs each dispatch as it is recorded. Every CPU module also has `locate`, for the native core.

On a GPU, the scalars and the scratch are parts of buffers: the start and the length of each come before `groups`.
No barrier follows the dispatch.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

from ..core.spec import Spec, entry_symbol
from ..core.target import THREADS, Target
from . import table
from .builder import Builder
from .cpu import entry
from .cpu.rounding import contract_series
from .frame import Frame, Machine
from .gpu import module as gpu_module
from .gpu.limits import GpuSchedule
from .linalg import Formula
from .rewrite import rewrite

# The module is already cut into dispatches and scheduled, which is what the earlier phases do.
FIRST_PHASE = "executable-configurations"

_MODULE = """\
#target = {target}
{layouts}
module @kernels {{
{executables}
  util.global private @device : !hal.device
{globals}
  util.initializer {{
    %first = arith.constant 0 : index
    %any = arith.constant -1 : i64
    %device = hal.devices.get %first : !hal.device
    util.global.store %device, @device : !hal.device
{loads}
    util.return
  }}
  util.func public @open_inline() -> !hal.command_buffer attributes {{iree.abi.stub}} {{
    %any = arith.constant -1 : i64
    %device = util.global.load @device : !hal.device
    %commands = hal.command_buffer.create device(%device : !hal.device) mode("OneShot|AllowInlineExecution")
        categories("Transfer|Dispatch") affinity(%any) : !hal.command_buffer
    util.return %commands : !hal.command_buffer
  }}
{hosts}
}}
"""

_LOAD = """\
    %loaded{number} = hal.executable.create device(%device : !hal.device) affinity(%any)
        target(@executable{number}::@variant) : !hal.executable
    util.global.store %loaded{number}, @loaded{number} : !hal.executable"""

_EXECUTABLE = """\
  hal.executable private @executable{number} {{
    hal.executable.variant public @variant target(#target) {{
{exports}
      builtin.module {{
{functions}
      }}
    }}
  }}"""

# Without a `dispatch_config`, IREE takes a GPU kernel to have one workgroup, and gives a CPU kernel no local memory.
_FUNCTION = """\
        func.func @{symbol}() attributes {{translation_info =
            #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline{workgroup}>{hints}}} {{
{body}
          return
        }}
        iree_codegen.dispatch_config @{symbol} {{
        ^bb0(%groups: index):
          %one = arith.constant 1 : index
          iree_codegen.yield %groups, %one, %one : index, index, index
        }}"""

# Left to itself, ptxas spills a few registers if one more workgroup then fits on a multiprocessor.
# IREE drops the attribute of the same name, but passes this one on.
_NO_SPILLS = ', passthrough = [["nvvm.minctasm", "1"]]'

_HOST = """\
  util.func public @record_{symbol}(%commands: !hal.command_buffer, {parameters}, %groups: index)
      attributes {{iree.abi.stub}} {{
    %start = arith.constant 0 : index
    %one = arith.constant 1 : index
    %whole = arith.constant -1 : index
    %loaded = util.global.load @loaded{loaded} : !hal.executable
    %function = hal.executable.lookup.function target(%loaded : !hal.executable)
        function(@executable{executable}::@variant::@{symbol}) : i64
    hal.command_buffer.dispatch<%commands : !hal.command_buffer> target(%loaded : !hal.executable)[%function]
        workgroups([%groups, %one, %one]) bindings([{bindings}]) flags("None")
{barrier}
    util.return
  }}"""

_BARRIER = """\
    hal.command_buffer.execution_barrier<%commands : !hal.command_buffer>
        source("Dispatch|Transfer|CommandRetire") target("CommandIssue|Dispatch|Transfer") flags("None")"""

# IREE's Python bindings can record a copy, but no barrier.
_BARRIER_HOST = f"""\
  util.func public @barrier(%commands: !hal.command_buffer) attributes {{iree.abi.stub}} {{
{_BARRIER}
    util.return
  }}"""


class _Function(NamedTuple):
    """Of its `bindings`, the last `parts` are parts of buffers."""

    symbol: str
    bindings: int
    body: Builder
    parts: int = 0
    hints: str = ""


def _machine(target: Target, attribute: str) -> Machine:
    if target.gpu is not None:
        return Machine(0, 0, "f64" not in target.gpu.without, divides_exactly=target.device == "cuda")
    size = re.search(r"native_vector_size = (\d+)", attribute)
    listed = re.search(r'cpu_features = "([^"]*)"', attribute)
    # The last mention of a feature decides.
    signs = {item[1:]: item[:1] for item in listed.group(1).split(",")} if listed else {}
    features = frozenset(name for name, sign in signs.items() if sign == "+")
    many = "avx512f" in features or "aarch64" in attribute or "arm_64" in attribute
    return Machine(int(size.group(1)) if size else 16, 32 if many else 16, True, features)


def _host_function(function: _Function, executable: int, loaded: int) -> str:
    buffers = [f"%buffer{i}" for i in range(function.bindings)]
    parts = [(f"%start{i}", f"%length{i}") for i in range(function.parts)]
    ranges = [("%start", "%whole")] * (function.bindings - function.parts) + parts
    parameters = [f"{buffer}: !hal.buffer" for buffer in buffers] + [f"{x}: index" for part in parts for x in part]
    return _HOST.format(
        symbol=function.symbol,
        executable=executable,
        loaded=loaded,
        parameters=", ".join(parameters),
        bindings=", ".join(f"({buffer} : !hal.buffer)[{at}, {size}]" for buffer, (at, size) in zip(buffers, ranges)),
        barrier="" if parts else _BARRIER,
    )


def _functions(
    kernels: Sequence[tuple[str, Spec, Formula]], target: Target, machine: Machine, x86: bool
) -> Iterator[_Function]:
    for symbol, spec, formula in kernels:
        schedule = table.schedule_for(spec, target)
        if target.gpu is None:
            count = len(spec.bindings) + 1
            frame = Frame(spec, contract_series(formula), machine, f"#layout{count}")
            entry.keep_subnormals(frame, x86)
            schedule.emit(frame)
            yield _Function(symbol, count, frame.builder)
            continue
        on_gpu = cast(GpuSchedule, schedule)
        parts = 1 + on_gpu.has_scratch(spec)
        hints = _NO_SPILLS if target.device == "cuda" and spec.kind != "map" else ""
        for number, emit in enumerate(on_gpu.entries(spec, target.gpu)):
            frame = Frame(spec, formula, machine, f"#layout{len(spec.bindings) + parts}")
            emit(frame)
            yield _Function(entry_symbol(symbol, number), len(spec.bindings) + parts, frame.builder, parts, hints)
    if not machine.is_gpu:
        yield _Function("locate", 1, entry.locate("#layout1", [symbol for symbol, _, _ in kernels]))


def _executables(functions: list[_Function], target: Target) -> list[list[_Function]]:
    """On CUDA, IREE has each kernel of an executable ask for the shared memory of them all, and a Vulkan driver may
    count it so too. So those that have any are compiled apart."""
    apart = [f for f in functions if target.is_gpu and "address_space<workgroup>" in f.body.text("")]
    return [group for group in ([f for f in functions if f not in apart], *([f] for f in apart)) if group]


def write_module(kernels: Sequence[tuple[str, Spec, Formula]], target: Target, attribute: str) -> str:
    """`attribute` is the target's `#hal.executable.target`."""
    machine = _machine(target, attribute)
    if target.gpu is not None:
        attribute = gpu_module.executable_target(target.device, target.gpu)
    else:
        settings = "debug_symbols = false, link_ukernel_bitcode = false"
        attribute = rewrite(r"\btarget_triple = ", rf"{settings}, \g<0>", attribute)
    workgroup = f" workgroup_size = [{THREADS}, 1, 1]" if target.is_gpu else ""
    layouts, executables, hosts = {}, [], [_BARRIER_HOST] if target.is_gpu else []
    functions = list(_functions(kernels, target, machine, "x86_64" in attribute))
    groups = _executables(functions, target)
    # IREE links the executables into the first, but for Vulkan's.
    loaded = range(len(groups) if target.device == "vulkan" else 1)
    for number, group in enumerate(groups):
        exports, bodies = [], []
        for ordinal, function in enumerate(group):
            symbol, layout = function.symbol, f"#layout{function.bindings}"
            bindings = ", ".join(["#hal.pipeline.binding<storage_buffer>"] * function.bindings)
            layouts[layout] = f"{layout} = #hal.pipeline.layout<bindings = [{bindings}]>"
            exports.append(f"      hal.executable.export public @{symbol} ordinal({ordinal}) layout({layout})")
            text = function.body.text(" " * 10)
            bodies.append(_FUNCTION.format(symbol=symbol, workgroup=workgroup, hints=function.hints, body=text))
            hosts.append(_host_function(function, number, number if number in loaded else 0))
        executables.append(_EXECUTABLE.format(number=number, exports="\n".join(exports), functions="\n".join(bodies)))
    return _MODULE.format(
        target=attribute,
        layouts="\n".join(layouts.values()),
        executables="\n".join(executables),
        globals="\n".join(f"  util.global private @loaded{number} : !hal.executable" for number in loaded),
        loads="\n".join(_LOAD.format(number=number) for number in loaded),
        hosts="\n".join(hosts),
    )
