"""The calls into torch-mlir and IREE. They can crash or hang, so only worker processes import this."""

import functools
import re
import shlex
import subprocess
from collections.abc import Callable, Sequence

from iree.compiler.api import Output, Session, Source
from torch_mlir import ir, passmanager
from torch_mlir.dialects import torch as torch_dialect

from ..compat import iree_compiler
from ..core.target import Target

# The importers give every value its type, and refining them again takes 0.2 s per kernel.
TO_BACKEND = "torch-function-to-torch-backend-pipeline{shape-dtype-refine=false}"
TO_LINALG = "torch-backend-to-linalg-on-tensors-backend-pipeline"

# Called before each step with its name, its input, and the command that repeats it on `input.mlir`.
Announce = Callable[[str, str, str], None]


class StageFailure(Exception):
    """The step that was announced last rejected its input."""


@functools.cache
def _context() -> ir.Context:
    context = ir.Context()
    context.enable_multithreading(False)
    torch_dialect.register_dialect(context)
    return context


def run_passes(source: str | ir.Module, pipeline: str, stage: str, announce: Announce) -> ir.Module:
    """Runs a torch-mlir pipeline; a module is changed in place."""
    pipeline = f"builtin.module({pipeline})"
    announce(stage, str(source), shlex.join(["torch-mlir-opt", f"--pass-pipeline={pipeline}", "input.mlir"]))
    try:
        module = ir.Module.parse(source, _context()) if isinstance(source, str) else source
        passmanager.PassManager.parse(pipeline, _context()).run(module.operation)
    except ir.MLIRError as error:
        raise StageFailure(str(error)) from None
    return module


def lower_to_linalg(source: str, announce: Announce) -> ir.Module:
    module = run_passes(source, TO_BACKEND, "torch backend lowering", announce)
    return run_passes(module, TO_LINALG, "linalg lowering", announce)


def run_iree(source: str, flags: Sequence[str], announce: Announce, start: str = "", stop: str = "") -> bytes:
    """Compiles from the phase `start` to a module's bytes, or to the IR of the phase `stop`."""
    phases = [f"--compile-{end}={phase}" for end, phase in (("from", start), ("to", stop)) if phase]
    command = shlex.join(["iree-compile", *flags, *phases, "input.mlir", "-o", "output.vmfb"])
    announce("IREE compilation", source, command)
    session = Session()
    try:
        session.set_flags(*flags)
    except ValueError:
        return _run_iree_tool(source, [*flags, *phases])
    invocation = session.invocation()
    invocation.enable_console_diagnostics()
    iree_compiler.set_phases(invocation, start, stop)
    parsed = invocation.parse_source(Source.wrap_buffer(session, source.encode(), buffer_name="input.mlir"))
    if not (parsed and invocation.execute()):
        raise StageFailure("")
    output = Output.open_membuffer()
    (invocation.output_ir if stop else invocation.output_vm_bytecode)(output)
    return bytes(output.map_memory())


def _run_iree_tool(source: str, flags: Sequence[str]) -> bytes:
    """Many flags are global to a process, and no session takes them. The stock tool takes them all."""
    tool = iree_compiler.bundled_tool("iree-compile") or "iree-compile"
    done = subprocess.run([tool, *flags, "-"], input=source.encode(), capture_output=True, check=False)
    if done.returncode:
        raise StageFailure(done.stderr.decode(errors="replace") or f"iree-compile exited ({done.returncode})")
    return done.stdout


@functools.cache
def executable_target(target: Target) -> str:
    """The `#hal.executable.target` attribute that IREE derives from the target's flags."""
    text = run_iree("func.func @f() { return }", target.flags, lambda *_: None, stop="preprocessing")
    found = re.search(r"#hal\.executable\.target<.*\}>(?=\]>)", text.decode())
    if found is None:
        raise StageFailure(f"IREE made no executable target of {target.flags}")
    return found.group(0)
