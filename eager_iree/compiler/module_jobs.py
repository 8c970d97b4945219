"""Worker jobs for whole modules, which take the stock road through torch-mlir and IREE's own scheduling."""

from collections.abc import Sequence

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import arith

from ..core.spec import Spec
from ..core.target import Target
from ..kernels.gpu import module as gpu_module
from . import jobs, toolchain
from .reference_jobs import BUFFERIZE

_TO_BACKEND = "torchdynamo-export-to-torch-backend-pipeline"
_LOWERINGS = {"linalg": toolchain.TO_LINALG, "tosa": "torch-backend-to-tosa-backend-pipeline"}
_INPUT_TYPES = {"linalg": "tm_tensor", "tosa": "tosa"}
# No higher optimization level: its fusions overflow the stack in a transformer with dynamic sizes.
_FLAGS = ("--iree-input-demote-f64-to-f32=false", "--iree-llvmcpu-stack-allocation-limit=65536")
_LARGEST_SHOWN = 16
# Otherwise they become views, whose lowering is wrong for some dynamic sizes.
_ALWAYS_LEGAL = ("aten.flatten.using_ints", "aten.unflatten.int")


def _to_backend(announce: toolchain.Announce, source: str, legal: Sequence[str] = ()) -> ir.Module:
    option = f"{{backend-legal-ops={','.join([*_ALWAYS_LEGAL, *legal])}}}"
    return toolchain.run_passes(source, _TO_BACKEND + option, "torch backend lowering", announce)


def _lower(announce: toolchain.Announce, source: str, pipeline: str) -> ir.Module:
    module = _to_backend(announce, source)
    return toolchain.run_passes(module, _LOWERINGS[pipeline], f"{pipeline} lowering", announce)


def show_stage(announce: toolchain.Announce, source: str, stage: str, legal: Sequence[str]) -> str:
    """The IR at one of `explain`'s stages. Ops in `legal` are kept whole for as long as there is a torch dialect."""
    if stage == "raw":
        module = toolchain.run_passes(source, "", "parsing", announce)
    elif stage == "torch":
        module = _to_backend(announce, source, legal)
    else:
        module = _lower(announce, source, "tosa" if stage == "tosa" else "linalg")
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


def build_module(
    announce: toolchain.Announce,
    source: str,
    pipeline: str,
    target: Target,
    standalone: tuple[dict[int, np.ndarray], int] | None = None,
) -> bytes:
    """An IREE module with a function `main`. `standalone` holds the arguments of `_embed`."""
    module = _lower(announce, source, pipeline)
    if standalone is not None:
        _embed(module, *standalone)
    # The two projects embed different revisions of MLIR, which agree only on the generic form.
    text = module.operation.get_asm(print_generic_op_form=True, enable_debug_info=True, use_local_scope=True)
    if target.gpu is not None:
        executable = gpu_module.executable_target(target.device, target.gpu)
        devices = f'hal.device.targets = [#hal.device.target<"{target.device}", [{executable}]> : !hal.device]'
        body, _, end = text.rpartition("\n}) : () -> ()")
        text = f"{body}\n}}) {{{devices}}} : () -> (){end}"
    return toolchain.run_iree(text, [*target.flags, *_FLAGS, f"--iree-input-type={_INPUT_TYPES[pipeline]}"], announce)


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
