"""For a wrong result of an upstream module: whose fault it is, and files that the stock tools take."""

import math
import shlex
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..backends import host_views
from ..backends.iree import IreeDevice
from ..backends.reference import reference_function
from ..compiler.pool import pool
from ..compiler.worker import Failure
from ..core import dtypes
from ..core.device import Device
from ..core.program import Dense, Invoke, Scalar
from ..core.source import AtenSource
from ..core.spec import Number
from ..core.storage import Storage
from ..core.target import Target
from ..dispatch import upstream
from ..dispatch.describing import describe_call
from ..dispatch.scan import Invocation
from ..dispatch.transfer import flat_span, read_bytes
from ..errors import CompileError
from ..runtime import observe
from ..tensor.enable import OpCall
from .comparison import Tolerances
from .reproducer import iree_device_for, run_command
from .snapshot import Finding, Replay, Snapshot, on_host

_SCRIPT = """\
#!/bin/sh
# {title}
# {summary}
# input.mlir is as torch-mlir's importer wrote it. The expected output is PyTorch's.
set -e
cd "$(dirname "$0")"
PATH="$PATH":{tools}
{commands}
"""


class WrongModule(NamedTuple):
    """A call of a module, and the `finding` about the result at `position` of its `results`.

    `like` has that result's shape and strides for PyTorch. The module gives the same memory, in the row-major `shape`.
    """

    call: str
    source: AtenSource
    target: Target
    arguments: Sequence[torch.Tensor | Number]
    position: int
    results: int
    shape: Sequence[int]
    like: torch.Tensor
    finding: Finding

    def blame(self) -> str | None:
        """``torch-mlir`` if its linalg is wrong on the reference backend too, and otherwise ``IREE``. None if the
        reference backend cannot run it."""
        arrays = [host_views.from_torch(x) if isinstance(x, torch.Tensor) else x for x in self.arguments]
        try:
            found = host_views.to_torch(reference_function(self.source, self.call)(*arrays)[self.position])
        except CompileError:
            return None
        if found.numel() != self.like.numel():
            return "torch-mlir"
        result = found.view(self.like.dtype).as_strided(self.like.shape, self.like.stride())
        return "IREE" if self.finding.judge(result) is None else "torch-mlir"

    def save(self, title: str) -> str:
        """Gives the new directory."""
        try:
            commands = pool.run("module_jobs.stock_commands", self.source, self.target)
        except Failure as failure:
            raise failure.as_error("The reproducer") from None
        directory, difference = Path(tempfile.mkdtemp(prefix="eager_iree-lockstep-")), self.finding.difference
        (directory / "input.mlir").write_text(self.source.text)
        inputs = [_save(directory, f"input{i}", x) for i, x in enumerate(self.arguments)]
        outputs = ["(ignored)"] * self.results
        expected = flat_span(torch.empty_like(self.like).copy_(self.finding.expected)).view(self.shape)
        outputs[self.position] = _save(directory, "expected", expected)
        commands.append(run_command(self.target, inputs, outputs, expected.dtype, difference))
        fields = {"title": " ".join(title.split()), "summary": difference.summary, "commands": "\n".join(commands)}
        (directory / "reproduce.sh").write_text(
            _SCRIPT.format(**fields, tools=shlex.quote(sysconfig.get_path("scripts")))
        )
        return str(directory)


def _save(directory: Path, name: str, value: torch.Tensor | Number) -> str:
    """Writes a tensor's bytes, and gives `iree-run-module`'s name for it. IREE's integers have no sign."""
    if not isinstance(value, torch.Tensor):
        return repr(value)
    host_views.from_torch(value).tofile(directory / f"{name}.bin")
    element = dtypes.NAMES[value.dtype].removeprefix("s").removeprefix("u")
    return f"{'x'.join([*map(str, value.shape), element])}=@{name}.bin"


def _argument(device: Device, run: observe.Run, operand: Dense | Scalar) -> torch.Tensor:
    if type(operand) is Scalar:
        return torch.tensor(operand.number(run.values), dtype=operand.dtype, device="cpu")
    assert type(operand) is Dense
    shape: Any = operand.shape
    if 0 in shape:
        return torch.empty(shape, dtype=operand.dtype, device="cpu")
    data = read_bytes(device, run.storages[operand.slot], 0, math.prod(shape) * operand.dtype.itemsize)
    return data.view(operand.dtype).view(shape)


def find_wrong_module(before: Replay, tolerances: Tolerances) -> WrongModule | None:
    """Runs an op again, and checks each module that it is made of. Gives the first that is wrong by itself."""
    device = before.device
    found: list[WrongModule] = []

    def check(invocation: Invocation, run: Any) -> Any:
        if found:
            return run()
        part = Snapshot(OpCall(invocation.signature.op, tuple(invocation.args), invocation.kwargs, device))
        heard: list[tuple[AtenSource, list[torch.Tensor], dict[Storage, Dense]]] = []

        def listen(started: observe.Run) -> None:
            step, source = started.runner.program.steps[-1], started.runner.kernels()[-1].source
            assert type(step) is Invoke and isinstance(source, AtenSource)
            arguments = [_argument(device, started, operand) for operand in step.operands]
            heard.append((source, arguments, {started.storages[result.slot]: result for result in step.results}))

        with observe.listening(listen):
            results = run()
            outputs = part.outputs(results, invocation.args, invocation.kwargs)
            actual = on_host(outputs)
        finding = part.check(actual, tolerances) if heard else None
        if finding is not None and finding.number is not None:
            (source, arguments, made), storage = heard[0], outputs[finding.number]._view.storage
            if storage in made:
                call, target = describe_call(part.name, part.args, part.kwargs), iree_device_for(device).target
                place = list(made).index(storage), len(made), made[storage].shape, actual[finding.number]
                found.append(WrongModule(call, source, target, arguments, *place, finding))  # type: ignore[arg-type]
        return results

    token = upstream.module_watcher.set(check)
    try:
        on_host(before.run_on_device())
    finally:
        upstream.module_watcher.reset(token)
    return found[0] if found else None


def name_of_compiler(blame: str | None, device: Device) -> str | None:
    """What follows torch-mlir need not be IREE on a backend of the user's."""
    return "the backend" if blame == "IREE" and not isinstance(device, IreeDevice) else blame
