"""Worker jobs for the tools: the stages of a graph, a module to save, and what reproducers need."""

import re
import shlex
from collections.abc import Sequence

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import arith

from ..core.source import AtenSource
from ..core.spec import Spec
from ..core.target import Target, merged_flags
from . import jobs, stock_jobs, toolchain
from .reference_jobs import BUFFERIZE

_LARGEST_SHOWN = 16
_IREE_PHASES = {"flow": "flow", "executable": "executable-targets"}


def show_stage(
    announce: toolchain.Announce, source: AtenSource, stage: str, legal: Sequence[str], target: Target
) -> str:
    """The IR at one of `explain`'s stages. Ops in `legal` are kept whole for as long as there is a torch dialect."""
    if stage == "raw":
        module = toolchain.run_passes(source.text, "", "parsing", announce)
    elif stage == "torch":
        module = stock_jobs.to_backend_contract(announce, source, legal)
    else:
        module = stock_jobs.lower(announce, source, stage if stage in ("tosa", "stablehlo") else "linalg")
    if stage in _IREE_PHASES:
        text, flags = stock_jobs.iree_input(module, target), stock_jobs.iree_flags(target, "linalg")
        shown = toolchain.run_iree(text, flags, announce, stop=_IREE_PHASES[stage]).decode()
        return re.sub(r'dense<"0x[0-9A-F]+">', "dense_resource<__elided__>", shown)
    if stage == "bufferized":
        module = toolchain.run_passes(module, BUFFERIZE, "bufferization", announce)
    return module.operation.get_asm(large_elements_limit=_LARGEST_SHOWN, large_resource_limit=0)


def _embed(module: ir.Module, constants: dict[int, np.ndarray], results: int) -> None:
    """Turns these arguments of `main` into constants, and keeps only its first `results` results."""
    (function,) = (op for op in module.body.operations if op.operation.name == "func.func")
    block = function.regions[0].blocks[0]
    with module.context, ir.Location.unknown():
        for position, array in sorted(constants.items(), reverse=True):
            argument = block.arguments[position]
            literal = str(array.tolist()).lower() if array.dtype == np.bool_ else f'"0x{array.tobytes().hex()}"'
            value = ir.Attribute.parse(f"dense<{literal if array.size else ''}> : {argument.type}")
            constant = arith.ConstantOp(argument.type, value, ip=ir.InsertionPoint.at_block_begin(block))
            argument.replace_all_uses_with(constant.result)
            block.erase_argument(position)
        old = block.operations[len(block.operations) - 1]
        kept = list(old.operands)[:results]
        ir.Operation.create("func.return", operands=kept, ip=ir.InsertionPoint(old))
        old.erase()
        signature = ir.FunctionType.get([x.type for x in block.arguments], [x.type for x in kept])
        function.attributes["function_type"] = ir.TypeAttr.get(signature)


def build_standalone(
    announce: toolchain.Announce, source: AtenSource, target: Target, constants: dict[int, np.ndarray], results: int
) -> bytes:
    """An IREE module with a function `main`. The last two arguments are those of `_embed`."""
    module = stock_jobs.lower(announce, source)
    _embed(module, constants, results)
    flags = stock_jobs.iree_flags(target, source.pipeline)
    return toolchain.run_iree(stock_jobs.iree_input(module, target), flags, announce)


def stock_commands(announce: toolchain.Announce, source: AtenSource, target: Target) -> list[str]:
    """The commands that take the source, as input.mlir, to output.vmfb with the two projects' own tools."""
    commands: dict[str, str] = {}

    def record(stage: str, text: str, command: str) -> None:
        commands[stage] = command
        announce(stage, text, command)

    stock_jobs.lower(record, source)
    lines, last = [], "input.mlir"
    for stage, command in commands.items():
        name = f"{stage.split()[0]}.mlir"
        lines.append(f"{command.removesuffix('input.mlir')}--mlir-print-op-generic {last} -o {name}")
        last = name
    flags = stock_jobs.iree_flags(target, source.pipeline)
    if target.gpu is not None:
        device = " ".join(stock_jobs.device_attribute(target).split()).partition("[")[2].rpartition(" : ")[0]
        flags = merged_flags(flags, (f"--iree-hal-target-device={device}",))
    return [*lines, shlex.join(["iree-compile", *flags, last, "-o", "output.vmfb"])]


def kernel_source(
    announce: toolchain.Announce, target: Target, kernels: Sequence[tuple[str, Spec, str]]
) -> tuple[str, str]:
    """The input and the command of the last step of building these eager kernels."""
    steps = []

    def record(*step: str) -> None:
        steps.append(step)
        announce(*step)

    jobs.build_kernels(record, target, kernels)
    return steps[-1][1], steps[-1][2]
