"""What a worker can be asked to do. Each job takes `announce` first."""

from collections.abc import Sequence

from ..core.spec import Spec
from ..core.target import Target
from ..kernels import module as executable
from ..kernels.gpu import module as gpu_module
from ..kernels.importer import to_torch_dialect
from ..kernels.linalg import Formula, read_linalg
from . import toolchain


def build_kernels(announce: toolchain.Announce, target: Target, kernels: Sequence[tuple[str, Spec, str]]) -> bytes:
    """One IREE module for (symbol, spec, label) triples. Linking costs 0.2 s however many there are."""
    formulas = []
    for symbol, spec, label in kernels:
        if spec.kind == "routine":
            formulas.append((symbol, spec, Formula([], {})))
            continue
        linalg = toolchain.lower_to_linalg(to_torch_dialect(spec, label), announce)
        formulas.append((symbol, spec, read_linalg(linalg, spec)))
    source = executable.write_module(formulas, target, toolchain.executable_target(target))
    start, flags = executable.FIRST_PHASE, target.flags
    if target.device == "vulkan" and target.gpu is not None:
        spirv = toolchain.run_iree(source, target.flags, announce, start=start, stop=gpu_module.SPIRV_PHASE)
        source, start = gpu_module.with_strict_floats(spirv.decode(), target.gpu), gpu_module.SPIRV_PHASE
        # IREE would link only those that need the same capabilities, and the module must know which there are.
        flags = (*flags, "--iree-hal-link-executables=false")
    return toolchain.run_iree(source, flags, announce, start=start)


def target_attribute(announce: toolchain.Announce, target: Target) -> str:
    """What IREE makes of the target's flags, a processor's features included."""
    return toolchain.executable_target(target)


def ready(announce: toolchain.Announce) -> None:
    """Returns once the worker has started."""
