"""Worker jobs that take torch-mlir's own lowerings and IREE's own code generation, for ops and for whole graphs."""

from collections.abc import Sequence

from torch_mlir import ir

from ..core.source import AtenSource
from ..core.target import Target, merged_flags
from ..kernels.gpu import module as gpu_module
from . import toolchain

_REFINED_TO_BACKEND = "torch-function-to-torch-backend-pipeline"
_GRAPH_TO_BACKEND = "torchdynamo-export-to-torch-backend-pipeline"
# In a whole graph they would become views, whose lowering is wrong for some dynamic sizes.
_ALWAYS_LEGAL = ("aten.flatten.using_ints", "aten.unflatten.int")
_BACKENDS = {
    "op": toolchain.TO_LINALG,
    "linalg": toolchain.TO_LINALG,
    "tosa": "torch-backend-to-tosa-backend-pipeline",
    "stablehlo": "torch-backend-to-stablehlo-backend-pipeline",
}
# No higher optimization level: its fusions overflow the stack in a transformer with dynamic sizes.
_FLAGS = ("--iree-input-demote-f64-to-f32=false", "--iree-llvmcpu-stack-allocation-limit=65536")


def to_backend_contract(announce: toolchain.Announce, source: AtenSource, legal: Sequence[str] = ()) -> ir.Module:
    """The ops in `legal` are not decomposed."""
    stage = "torch backend lowering"
    if source.pipeline != "op":
        option = f"{{backend-legal-ops={','.join([*_ALWAYS_LEGAL, *legal])}}}"
        return toolchain.run_passes(source.text, _GRAPH_TO_BACKEND + option, stage, announce)
    try:
        return toolchain.run_passes(source.text, toolchain.TO_BACKEND, stage, announce)
    except toolchain.StageFailure as failure:
        # Some of torch-mlir's decompositions leave the types of their parts to be inferred.
        if "tensor with unknown" not in str(failure):
            raise
    return toolchain.run_passes(source.text, _REFINED_TO_BACKEND, stage, announce)


def lower(announce: toolchain.Announce, source: AtenSource, backend: str = "") -> ir.Module:
    """The source in the dialect of its own pipeline, or else of `backend`."""
    if "!torch." not in source.text and "func.func" in source.text:  # A user's backend has lowered it already.
        return toolchain.run_passes(source.text, "", "parsing", announce)
    name = backend or source.pipeline
    stage = f"{'linalg' if name == 'op' else name} lowering"
    return toolchain.run_passes(to_backend_contract(announce, source), _BACKENDS[name], stage, announce)


def try_lowering(announce: toolchain.Announce, source: AtenSource) -> None:
    """Fails if torch-mlir cannot lower the source."""
    lower(announce, source)


def iree_flags(target: Target, pipeline: str) -> tuple[str, ...]:
    return merged_flags((*_FLAGS, f"--iree-input-type={'tosa' if pipeline == 'tosa' else 'tm_tensor'}"), target.flags)


def device_attribute(target: Target) -> str:
    """What tells IREE of a GPU, for which it has no flags."""
    assert target.gpu is not None
    executable = gpu_module.executable_target(target.device, target.gpu)
    return f'hal.device.targets = [#hal.device.target<"{target.device}", [{executable}]> : !hal.device]'


def iree_input(module: ir.Module, target: Target) -> str:
    # The two projects embed different revisions of MLIR, which agree only on the generic form.
    text = module.operation.get_asm(print_generic_op_form=True, enable_debug_info=True, use_local_scope=True)
    if target.gpu is None:
        return text
    body, _, end = text.rpartition("\n})")
    if end.startswith(" {"):
        return f"{body}\n}}) {{{device_attribute(target)}, {end[2:]}"
    return f"{body}\n}}) {{{device_attribute(target)}}}{end}"


def build_modules(
    announce: toolchain.Announce, target: Target, sources: Sequence[tuple[str, AtenSource, str]]
) -> bytes:
    """One IREE module for (symbol, source, label) triples of one pipeline. Each `main` is named by its symbol."""
    modules = [lower(announce, source) for _, source, _ in sources]
    for (symbol, _, _), module in zip(sources, modules):
        functions = [op for op in module.body.operations if op.operation.name == "func.func"]
        public = next(op for op in functions if "sym_visibility" not in op.attributes)
        public.attributes["sym_name"] = ir.StringAttr.get(symbol, module.context)
        if module is not modules[0]:
            for op in list(module.body.operations):
                modules[0].body.append(op)
    return toolchain.run_iree(iree_input(modules[0], target), iree_flags(target, sources[0][1].pipeline), announce)
