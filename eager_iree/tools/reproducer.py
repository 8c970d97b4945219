"""Saves one call's kernels, inputs and expected output, for `iree-compile` and `iree-run-module` alone."""

import shlex
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch

from ..backends import host_views
from ..backends.iree import IreeDevice
from ..backends.resolving import resolve
from ..compiler.pool import pool
from ..compiler.worker import Failure
from ..core import dtypes
from ..core.device import Device
from ..core.program import Allocate, Launch
from ..core.spec import Number, Spec, entry_symbol
from ..core.storage import Storage
from ..core.target import Target
from ..dispatch.transfer import read_bytes, view_bytes
from ..dispatch.wrapper import DeviceTensor
from ..errors import EagerIREEError
from ..kernels import table
from ..kernels.importer import to_torch_dialect
from ..runtime import observe
from ..runtime.hal import packed_words
from .comparison import Difference
from .snapshot import Replay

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


class _Issued(NamedTuple):
    """A launch with its scalars complete. `storages` index `_Trace.initial`."""

    spec: Spec
    name: str
    storages: list[int]
    scalars: Sequence[Number]


class _Trace:
    """The launches of the programs that it hears of. `initial` holds each storage's bytes before its first launch."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.launches: list[_Issued] = []
        self.initial: list[torch.Tensor] = []
        self.numbers: dict[Storage, int] = {}
        self._versions: dict[Storage, int] = {}

    def _new(self, data: torch.Tensor) -> int:
        self.initial.append(data)
        return len(self.initial) - 1

    def __call__(self, run: observe.Run) -> None:
        program, kernels = run.runner.program, iter(run.runner.kernels())
        for storage in run.storages[: program.operands]:
            # What no launch has made, or the host has written since, is an input.
            if storage not in self.numbers or self._versions[storage] != storage.version:
                self.numbers[storage] = self._new(read_bytes(self._device, storage, 0, storage.nbytes))
                self._versions[storage] = storage.version or 0
        slots = {slot: self.numbers[storage] for slot, storage in enumerate(run.storages[: program.operands])}
        for step in program.steps:
            if type(step) is Allocate:
                slots[step.slot] = self._new(torch.zeros(step.length * step.dtype.itemsize, dtype=torch.uint8))
            elif type(step) is Launch:
                storages = [slots[slot] for slot in step.slots]
                self.launches.append(
                    _Issued(cast(Spec, next(kernels).source), program.name, storages, step.completed(run.values))
                )
        for slot, storage in enumerate(run.storages):
            self.numbers[storage] = slots[slot]
            self._versions[storage] = self._versions.get(storage, 0) + (slot in program.written)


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


def _typed_inputs(trace: _Trace) -> list[torch.Tensor]:
    """Each storage in the dtype that kernels see, and in whole words, which is how a GPU reads them."""
    names = {n: b.dtype for launch in trace.launches for n, b in zip(launch.storages, launch.spec.bindings)}
    padded = [torch.cat([data, data.new_zeros(-len(data) % 8 if len(data) else 8)]) for data in trace.initial]
    return [data.view(dtypes.BY_NAME[names.get(number, "ui8")]) for number, data in enumerate(padded)]


def _calls(launch: _Issued, symbol: str, target: Target, inputs: list[torch.Tensor]) -> list[str]:
    """The lines that record a launch. Its scalars and its scratch are added to the `inputs`."""

    def added(data: bytes) -> int:
        inputs.append(torch.frombuffer(bytearray(data + bytes(-len(data) % 8)), dtype=torch.int64))
        return len(inputs) - 1

    spec, lines = launch.spec, []
    grids = table.grids(spec, launch.scalars, target, 1)
    scratch = [] if grids[0].scratch_bytes is None else [added(bytes(max(8, *(g.scratch_bytes or 0 for g in grids))))]
    for grid in grids:
        words = added(packed_words(spec, grid.words, target))
        ranges = [x for part in (words, *scratch) for x in (0, inputs[part].nbytes)] if target.is_gpu else []
        numbers = {f"%number{words}_{i}": number for i, number in enumerate([*ranges, grid.groups])}
        buffers = [f"%buffer{number}" for number in (*launch.storages, words, *scratch)]
        types = ", ".join(["!hal.command_buffer", *["!hal.buffer"] * len(buffers), *["index"] * len(numbers)])
        arguments = ", ".join(["%commands", *buffers, *numbers])
        lines += [f"{name} = arith.constant {number} : index" for name, number in numbers.items()]
        lines.append(f"util.call @record_{entry_symbol(symbol, grid.entry)}({arguments}) : ({types}) -> ()")
        lines += ["util.call @barrier(%commands) : (!hal.command_buffer) -> ()"] * target.is_gpu
    return lines


def _write_program(
    directory: Path, trace: _Trace, target: Target, result: int, expected: torch.Tensor
) -> tuple[str, list[str]]:
    """Writes the IR and the inputs. Gives the command that compiles it, and the inputs' names."""
    inputs, calls = _typed_inputs(trace), []
    labels = {launch.spec: launch.name for launch in trace.launches}
    symbols = {spec: f"kernel{number}" for number, spec in enumerate(labels)}
    for launch in trace.launches:
        calls += _calls(launch, symbols[launch.spec], target, inputs)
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


def _replay(before: Replay, trace: _Trace, number: int) -> DeviceTensor:
    """Runs the work again, and gives its output `number`."""
    with observe.listening(trace):
        output = before.run_on_device()[number]
    if not isinstance(output, DeviceTensor) or output._view.storage not in trace.numbers:
        raise EagerIREEError("no kernel wrote this result")
    return output


def iree_device_for(device: Device) -> IreeDevice:
    """Reproducers of a backend that is not IREE's are for IREE's CPU."""
    found = device if isinstance(device, IreeDevice) else resolve("cpu")
    assert isinstance(found, IreeDevice)
    return found


def run_command(
    target: Target, inputs: list[str], outputs: list[str], dtype: torch.dtype, difference: Difference
) -> str:
    """It fails unless output.vmfb gives the `outputs`, to within the tolerances of the `difference`."""
    driver = target.device if target.is_gpu else "local-sync"
    run = ["iree-run-module", f"--device={driver}", "--module=output.vmfb", "--function=main"]
    run += [f"--input={name}" for name in inputs] + [f"--expected_output={name}" for name in outputs]
    if dtype.is_floating_point:
        run += [f"--expected_{_element(dtype)}_threshold={difference.atol:g}", f"--expected_rtol={difference.rtol:g}"]
    return shlex.join(run)


def save_reproducer(before: Replay, number: int, expected: torch.Tensor, difference: Difference, title: str) -> str:
    """Gives the new directory."""
    trace, target = _Trace(before.device), iree_device_for(before.device).target
    storage, layout, offset = _replay(before, trace, number)._view
    if (layout.shape, layout.dtype) != (expected.shape, expected.dtype):
        raise EagerIREEError("the fault is in the result's shape or dtype, which no kernel decides")
    result = trace.numbers[storage]
    wanted = trace.initial[result].clone()
    view_bytes(wanted, layout, offset * layout.dtype.itemsize).copy_(expected)
    wanted = wanted[: len(wanted) - len(wanted) % layout.dtype.itemsize].view(layout.dtype)
    directory = Path(tempfile.mkdtemp(prefix="eager_iree-lockstep-"))
    command, inputs = _write_program(directory, trace, target, result, wanted)
    torch.save({"args": before.args, "kwargs": before.kwargs, "expected": expected}, directory / "call.pt")
    script = _SCRIPT.format(
        title=" ".join(title.split()),
        summary=difference.summary,
        number=number,
        layout=f"shape {list(layout.shape)}, strides {list(layout.strides)}, offset {offset}",
        tools=shlex.quote(sysconfig.get_path("scripts")),
        compile=command,
        run=run_command(target, inputs, [_save(directory, "expected", wanted)], layout.dtype, difference),
    )
    (directory / "reproduce.sh").write_text(script)
    return str(directory)
