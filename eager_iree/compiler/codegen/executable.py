"""Wraps kernels in an IREE module: one executable, and host functions that launch each kernel.

For a kernel `k`, `record_k(commands, storages..., scalars, groups)` adds its dispatch to a command
buffer, and `run_k(storages..., scalars, groups)` runs it and waits. They take raw buffers, so a launch
allocates nothing. On `local-sync`, the command buffer of `open_inline()` runs each dispatch as it is
recorded.
"""

import re
from collections.abc import Sequence

from ...graph.spec import Spec
from ..target import Target
from . import gpu_loops, gpu_matmul, gpu_module, loops, matmul
from .constants import STACK_BYTES
from .frame import Frame, Machine
from .gpu_team import THREADS
from .program import Program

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

_FUNCTION = """\
        func.func @{symbol}() attributes {{translation_info =
            #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline{workgroup}>}} {{
{body}
          return
        }}"""

_HOST = """\
  util.func public @record_{symbol}(%commands: !hal.command_buffer, {parameters}) attributes {{iree.abi.stub}} {{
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
  }}
  util.func public @run_{symbol}({parameters}) attributes {{iree.abi.stub}} {{
    %any = arith.constant -1 : i64
    %forever = arith.constant -1 : i32
    %now = util.null : !hal.fence
    %device = util.global.load @device : !hal.device
    %commands = hal.command_buffer.create device(%device : !hal.device) mode(OneShot)
        categories("Transfer|Dispatch") affinity(%any) : !hal.command_buffer
    util.call @record_{symbol}(%commands, {names}) : (!hal.command_buffer, {types}) -> ()
    hal.command_buffer.finalize<%commands : !hal.command_buffer>
    %done = hal.fence.create device(%device : !hal.device) flags("None") : !hal.fence
    hal.device.queue.execute<%device : !hal.device> affinity(%any) wait(%now) signal(%done)
        commands(%commands) flags("None")
    %status = hal.fence.await until([%done]) timeout_millis(%forever) flags("None") : i32
    util.status.check_ok %status, "the kernel failed"
    util.return
  }}"""


def _machine(target: Target, attribute: str) -> Machine:
    if target.gpu is not None:
        return Machine(0, 0, "f64" not in target.gpu.without)
    size = re.search(r"native_vector_size = (\d+)", attribute)
    many = "+avx512f" in attribute or "aarch64" in attribute or "arm_64" in attribute
    return Machine(int(size.group(1)) if size else 16, 32 if many else 16, True)


def _host_functions(symbol: str, count: int) -> str:
    buffers = [f"%buffer{i}" for i in range(count)]
    names, types = [*buffers, "%groups"], ["!hal.buffer"] * count + ["index"]
    return _HOST.format(
        symbol=symbol,
        parameters=", ".join(f"{name}: {type_}" for name, type_ in zip(names, types)),
        bindings=", ".join(f"({buffer} : !hal.buffer)[%start, %whole]" for buffer in buffers),
        names=", ".join(names),
        types=", ".join(types),
    )


def write_module(kernels: Sequence[tuple[str, Spec, Program]], target: Target, attribute: str) -> str:
    """`attribute` is the target's `#hal.executable.target`."""
    machine = _machine(target, attribute)
    if target.gpu is not None:
        attribute = gpu_module.executable_target(target.device, target.gpu)
    else:
        limit = f"max_stack_allocation_size = {STACK_BYTES} : i64"
        settings = f"{limit}, debug_symbols = false, link_ukernel_bitcode = false"
        attribute = re.sub(r"max_stack_allocation_size = \d+ : i64", settings, attribute)
    workgroup = f" workgroup_size = [{THREADS}, 1, 1]" if target.is_gpu else ""
    products, others = (gpu_matmul, gpu_loops) if target.is_gpu else (matmul, loops)
    layouts, exports, functions, hosts = {}, [], [], [gpu_module.BARRIER] if target.is_gpu else []
    for ordinal, (symbol, spec, program) in enumerate(kernels):
        count = len(spec.bindings) + 1
        layout = f"#layout{count}"
        bindings = ", ".join(["#hal.pipeline.binding<storage_buffer>"] * count)
        layouts[layout] = f"{layout} = #hal.pipeline.layout<bindings = [{bindings}]>"
        frame = Frame(spec, program, machine, layout)
        (products if spec.kind == "matmul" else others).emit(frame)
        exports.append(f"      hal.executable.export public @{symbol} ordinal({ordinal}) layout({layout})")
        functions.append(_FUNCTION.format(symbol=symbol, workgroup=workgroup, body=frame.builder.text(" " * 10)))
        if target.is_gpu:
            functions.append(gpu_module.ANY_GROUP_COUNT.format(symbol=symbol))
        hosts.append(_host_functions(symbol, count))
    return _MODULE.format(
        target=attribute,
        layouts="\n".join(layouts.values()),
        exports="\n".join(exports),
        functions="\n".join(functions),
        hosts="\n".join(hosts),
    )
