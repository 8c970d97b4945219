"""Wraps kernels in an IREE module: one executable, and host functions that launch each kernel.

For a kernel `k`, `record_k(commands, storages..., scalars, groups)` adds its dispatch to a command
buffer. It takes raw buffers, so a launch allocates nothing. On `local-sync`, the command buffer of
`open_inline()` runs each dispatch as it is recorded. Every CPU module also has `locate`, for the native core.
"""

import re
from collections.abc import Iterator, Sequence

from ..core.spec import Spec
from ..core.target import Target
from . import table
from .builder import Builder
from .cpu import entry
from .cpu.rounding import contract_series
from .frame import Frame, Machine
from .gpu import module as gpu_module
from .gpu.team import THREADS
from .linalg import Formula
from .rewrite import rewrite

# The module is already cut into dispatches and scheduled, which is what the earlier phases do.
FIRST_PHASE = "executable-configurations"

_MODULE = """\
#target = {target}
{layouts}
module @kernels {{
  hal.executable private @executable {{
    hal.executable.variant public @variant target(#target) {{
{exports}
      builtin.module {{
{functions}
      }}
    }}
  }}
  util.global private @device : !hal.device
  util.global private @loaded : !hal.executable
  util.initializer {{
    %first = arith.constant 0 : index
    %any = arith.constant -1 : i64
    %device = hal.devices.get %first : !hal.device
    %loaded = hal.executable.create device(%device : !hal.device) affinity(%any)
        target(@executable::@variant) : !hal.executable
    util.global.store %device, @device : !hal.device
    util.global.store %loaded, @loaded : !hal.executable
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

# Without a `dispatch_config`, IREE takes a GPU kernel to have one workgroup, and gives a CPU kernel no local memory.
_FUNCTION = """\
        func.func @{symbol}() attributes {{translation_info =
            #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline{workgroup}>}} {{
{body}
          return
        }}
        iree_codegen.dispatch_config @{symbol} {{
        ^bb0(%groups: index):
          %one = arith.constant 1 : index
          iree_codegen.yield %groups, %one, %one : index, index, index
        }}"""

_HOST = """\
  util.func public @record_{symbol}(%commands: !hal.command_buffer, {parameters}, %groups: index)
      attributes {{iree.abi.stub}} {{
    %start = arith.constant 0 : index
    %one = arith.constant 1 : index
    %whole = arith.constant -1 : index
    %loaded = util.global.load @loaded : !hal.executable
    %function = hal.executable.lookup.function target(%loaded : !hal.executable)
        function(@executable::@variant::@{symbol}) : i64
    hal.command_buffer.dispatch<%commands : !hal.command_buffer> target(%loaded : !hal.executable)[%function]
        workgroups([%groups, %one, %one]) bindings([{bindings}]) flags("None")
    hal.command_buffer.execution_barrier<%commands : !hal.command_buffer>
        source("Dispatch|Transfer|CommandRetire") target("CommandIssue|Dispatch|Transfer") flags("None")
    util.return
  }}"""


def _machine(target: Target, attribute: str) -> Machine:
    if target.gpu is not None:
        return Machine(0, 0, "f64" not in target.gpu.without)
    size = re.search(r"native_vector_size = (\d+)", attribute)
    listed = re.search(r'cpu_features = "([^"]*)"', attribute)
    # The last mention of a feature decides.
    signs = {item[1:]: item[:1] for item in listed.group(1).split(",")} if listed else {}
    features = frozenset(name for name, sign in signs.items() if sign == "+")
    many = "avx512f" in features or "aarch64" in attribute or "arm_64" in attribute
    return Machine(int(size.group(1)) if size else 16, 32 if many else 16, True, features)


def _host_function(symbol: str, count: int) -> str:
    buffers = [f"%buffer{i}" for i in range(count)]
    return _HOST.format(
        symbol=symbol,
        parameters=", ".join(f"{buffer}: !hal.buffer" for buffer in buffers),
        bindings=", ".join(f"({buffer} : !hal.buffer)[%start, %whole]" for buffer in buffers),
    )


def _bodies(
    kernels: Sequence[tuple[str, Spec, Formula]], target: Target, machine: Machine, x86: bool
) -> Iterator[tuple[str, int, Builder]]:
    """The symbol, the number of bindings and the code of each function."""
    for symbol, spec, formula in kernels:
        count = len(spec.bindings) + 1
        frame = Frame(spec, formula if machine.is_gpu else contract_series(formula), machine, f"#layout{count}")
        if not machine.is_gpu:
            entry.keep_subnormals(frame, x86)
        table.schedule_for(spec, target).emit(frame)
        yield symbol, count, frame.builder
    if not machine.is_gpu:
        yield "locate", 1, entry.locate("#layout1", [symbol for symbol, _, _ in kernels])


def write_module(kernels: Sequence[tuple[str, Spec, Formula]], target: Target, attribute: str) -> str:
    """`attribute` is the target's `#hal.executable.target`."""
    machine = _machine(target, attribute)
    if target.gpu is not None:
        attribute = gpu_module.executable_target(target.device, target.gpu)
    else:
        settings = "debug_symbols = false, link_ukernel_bitcode = false"
        attribute = rewrite(r"\btarget_triple = ", rf"{settings}, \g<0>", attribute)
    workgroup = f" workgroup_size = [{THREADS}, 1, 1]" if target.is_gpu else ""
    functions, hosts = [], [gpu_module.BARRIER] if target.is_gpu else []
    layouts, exports = {}, []
    for ordinal, (symbol, count, body) in enumerate(_bodies(kernels, target, machine, "x86_64" in attribute)):
        layout = f"#layout{count}"
        bindings = ", ".join(["#hal.pipeline.binding<storage_buffer>"] * count)
        layouts[layout] = f"{layout} = #hal.pipeline.layout<bindings = [{bindings}]>"
        exports.append(f"      hal.executable.export public @{symbol} ordinal({ordinal}) layout({layout})")
        functions.append(_FUNCTION.format(symbol=symbol, workgroup=workgroup, body=body.text(" " * 10)))
        hosts.append(_host_function(symbol, count))
    return _MODULE.format(
        target=attribute,
        layouts="\n".join(layouts.values()),
        exports="\n".join(exports),
        functions="\n".join(functions),
        hosts="\n".join(hosts),
    )
