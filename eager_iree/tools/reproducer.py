"""Saves one call's kernels, inputs and expected output, for `iree-compile` and `iree-run-module` alone."""

import shlex
import sysconfig
import tempfile
from pathlib import Path

import numpy as np
import torch

from ..backends import host_views
from ..backends.iree import EagerModeIREELinalgOnTensorsBackend, resolve_backend
from ..compiler.pool import pool
from ..compiler.worker import Failure
from ..config import options
from ..core import dtypes
from ..core.target import Target
from ..counters import counters
from ..dispatch.dispatcher import dispatch
from ..dispatch.queue import queue
from ..dispatch.transfer import view_bytes
from ..dispatch.wrapper import DeviceTensor
from ..errors import EagerIREEError
from ..kernels import table
from ..kernels.importer import to_torch_dialect
from ..backends.drivers import IREE_DEVICE_MAP
from ..runtime.hal import scalar_packer
from .comparison import Difference
from .recorder import Recorder
from .snapshot import Snapshot

# Kernels take raw buffers and return nothing; `iree-run-module` passes and compares buffer views.
_MAIN = """\
  util.func public @main({parameters}) -> !hal.buffer_view attributes {{iree.abi.stub}} {{
    %any = arith.constant -1 : i64
    %forever = arith.constant -1 : i32
    %zero = arith.constant 0 : index
    %device = util.global.load @device : !hal.device
    %commands = hal.command_buffer.create device(%device : !hal.device) mode(OneShot)
        categories("Transfer|Dispatch") affinity(%any) : !hal.command_buffer
{body}
    hal.command_buffer.finalize<%commands : !hal.command_buffer>
    %none = util.null : !hal.fence
    %done = hal.fence.create device(%device : !hal.device) flags("None") : !hal.fence
    hal.device.queue.execute<%device : !hal.device> affinity(%any) wait(%none) signal(%done)
        commands(%commands) flags("None")
    %status = hal.fence.await until([%done]) timeout_millis(%forever) flags("None") : i32
    util.status.check_ok %status, "a kernel failed"
    %count = arith.constant {count} : index
    %bytes = arith.constant {nbytes} : index
    %type = hal.element_type<{element}> : i32
    %dense = hal.encoding_type<dense_row_major> : i32
    %result = hal.buffer_view.create buffer(%buffer{result} : !hal.buffer)[%zero, %bytes] shape([%count])
        type(%type) encoding(%dense) : !hal.buffer_view
    util.return %result : !hal.buffer_view
  }}
}}
"""

_SCRIPT = """\
#!/bin/sh
# {title}
# {summary}
# The output is the flat storage of result {number}: {layout}.
# input.mlir is what IREE compiles, and kernel*.mlir is the same kernels in the torch dialect.
set -e
cd "$(dirname "$0")"
PATH="$PATH":{tools}
{compile}
{run}
"""


def _element(dtype: torch.dtype) -> str:
    if dtype not in dtypes.NAMES:
        raise EagerIREEError(f"no kernel computes in {dtype}")
    return "ui8" if dtype is torch.bool else dtypes.NAMES[dtype]


def _save(directory: Path, name: str, flat: torch.Tensor) -> str:
    """Writes a flat tensor, and gives `iree-run-module`'s name for it."""
    if flat.dtype is torch.bfloat16:  # NumPy's format has no such type.
        host_views.from_torch(flat).tofile(directory / f"{name}.bin")
        return f"{len(flat)}xbf16=@{name}.bin"
    np.save(directory / f"{name}.npy", flat.view(torch.uint8).numpy() if flat.dtype is torch.bool else flat.numpy())
    return f"@{name}.npy"


def _typed_inputs(recorder: Recorder) -> list[torch.Tensor]:
    """Each storage in the dtype that kernels see, and in whole words, which is how a GPU reads them."""
    names = {n: b.dtype for launch in recorder.launches for n, b in zip(launch.storages, launch.spec.bindings)}
    padded = [torch.cat([data, data.new_zeros(-len(data) % 8 if len(data) else 8)]) for data in recorder.initial]
    return [data.view(dtypes.BY_NAME[names.get(number, "ui8")]) for number, data in enumerate(padded)]


def _write_program(
    directory: Path, recorder: Recorder, target: Target, result: int, expected: torch.Tensor
) -> tuple[str, list[str]]:
    """Writes the IR and the inputs. Gives the command that compiles it, and the inputs' names."""
    inputs, calls = _typed_inputs(recorder), []
    labels = {launch.spec: launch.name for launch in recorder.launches}
    symbols = {spec: f"kernel{number}" for number, spec in enumerate(labels)}
    for launch in recorder.launches:
        for words, groups, _ in table.grids(launch.spec, launch.scalars, target, 1):
            buffers = [f"%buffer{number}" for number in (*launch.storages, len(inputs))]
            calls += [
                f"%groups{len(inputs)} = arith.constant {groups} : index",
                f"util.call @record_{symbols[launch.spec]}(%commands, {', '.join(buffers)}, %groups{len(inputs)})"
                f" : (!hal.command_buffer, {'!hal.buffer, ' * len(buffers)}index) -> ()",
            ]
            inputs.append(torch.frombuffer(bytearray(scalar_packer(launch.spec).pack(*words)), dtype=torch.int64))
    numbers = range(len(inputs))
    unwrapped = [f"%buffer{i} = hal.buffer_view.buffer<%input{i} : !hal.buffer_view> : !hal.buffer" for i in numbers]
    kernels = [(symbols[spec], spec, label) for spec, label in labels.items()]
    try:
        source, command = pool.run("module_jobs.kernel_source", target, kernels)
    except Failure as failure:
        raise failure.as_error("The reproducer") from None
    main = _MAIN.format(
        parameters=", ".join(f"%input{i}: !hal.buffer_view" for i in numbers),
        body="\n".join(f"    {line}" for line in unwrapped + calls),
        count=len(expected),
        nbytes=expected.nbytes,
        element=_element(expected.dtype),
        result=result,
    )
    (directory / "input.mlir").write_text(source[: source.rindex("}")] + main)
    for symbol, spec, label in kernels:
        (directory / f"{symbol}.mlir").write_text(to_torch_dialect(spec, label))
    return command, [_save(directory, f"input{i}", flat) for i, flat in enumerate(inputs)]


def _replay(before: Snapshot, recorder: Recorder, number: int) -> DeviceTensor:
    """Runs the call again, uncounted, and gives its output `number`."""
    counts = counters.snapshot()
    try:
        with options(fuse=False):
            output = before.run_on(recorder, dispatch)[number]
        queue.finish()
    finally:
        for name in ("ops", "launches", "compiles", "disk_hits"):
            setattr(counters, name, counts[name])
    if not isinstance(output, DeviceTensor) or not recorder.launches:
        raise EagerIREEError("no kernel wrote this result")
    return output


def save_reproducer(before: Snapshot, number: int, expected: torch.Tensor, difference: Difference, title: str) -> str:
    """Gives the new directory. Kernels of a backend that is not IREE's are saved for IREE's CPU."""
    backend, recorder = before.call.backend, Recorder(before.call.backend)
    iree = backend if isinstance(backend, EagerModeIREELinalgOnTensorsBackend) else resolve_backend("cpu")
    assert isinstance(iree, EagerModeIREELinalgOnTensorsBackend)
    try:
        storage, layout, offset = _replay(before, recorder, number)._state
        if (layout.shape, layout.dtype) != (expected.shape, expected.dtype):
            raise EagerIREEError("the fault is in the result's shape or dtype, which no kernel decides")
        result = recorder.number_of(storage.data)
        wanted = recorder.initial[result].clone()
        view_bytes(wanted, layout, offset * layout.dtype.itemsize).copy_(expected)
        wanted = wanted[: len(wanted) - len(wanted) % layout.dtype.itemsize].view(layout.dtype)
        directory = Path(tempfile.mkdtemp(prefix="eager_iree-lockstep-"))
        command, inputs = _write_program(directory, recorder, iree._device.target, result, wanted)
    finally:
        recorder.forget()
    torch.save({"args": before.args, "kwargs": before.kwargs, "expected": expected}, directory / "call.pt")
    driver = IREE_DEVICE_MAP[iree.device.partition(":")[0]].replace("local-task", "local-sync")
    run = ["iree-run-module", f"--device={driver}", "--module=output.vmfb", "--function=main"]
    run += [f"--input={name}" for name in inputs] + [f"--expected_output={_save(directory, 'expected', wanted)}"]
    if layout.dtype.is_floating_point:
        run += [f"--expected_{_element(layout.dtype)}_threshold={difference.atol:g}"]
        run += [f"--expected_rtol={difference.rtol:g}"]
    script = _SCRIPT.format(
        title=" ".join(title.split()),
        summary=difference.summary,
        number=number,
        layout=f"shape {list(layout.shape)}, strides {list(layout.strides)}, offset {offset}",
        tools=shlex.quote(sysconfig.get_path("scripts")),
        compile=command,
        run=shlex.join(run),
    )
    (directory / "reproduce.sh").write_text(script)
    return str(directory)
