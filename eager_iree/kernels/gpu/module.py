"""What a module of kernels needs on a GPU only: a description of the device, and strict floats."""

import re

from ...core.target import THREADS, Gpu
from ..rewrite import rewrite

# After this phase, a Vulkan module's kernels are in MLIR's SPIR-V dialect.
SPIRV_PHASE = "executable-targets"

_TARGET = """\
#hal.executable.target<{format}, {{iree_codegen.target_info = #iree_gpu.target<
  arch = "{arch}", features = "{features}",
  wgp = <compute = {compute}, storage = {storage}, subgroup = none, subgroup_size_choices = [{gpu.subgroup_size}],
    max_workgroup_sizes = [{threads}, 1, 1], max_thread_count_per_workgroup = {threads},
    max_workgroup_memory_bytes = {gpu.shared_bytes}, max_workgroup_counts = [65535, 1, 1]>>}}>"""


def executable_target(kind: str, gpu: Gpu) -> str:
    """IREE's own table of GPUs is of no use here: it lacks most devices, and sm_90."""
    if kind == "cuda":
        format_, features = '"cuda", "cuda-nvptx-fb"', "+ptx78" if int(gpu.arch[3:]) >= 89 else "+ptx76"
    else:
        format_, features = '"vulkan-spirv", "vulkan-spirv-fb"', "spirv:v1.6,cap:Shader"
    optional = {"f64": ("fp64", "b64"), "i16": ("int16", "b16"), "i8": ("int8", "b8")}
    types = [("fp32", "b32"), ("int32", "b32"), ("int64", "b64")]
    types += [names for feature, names in optional.items() if feature not in gpu.without]
    compute, storage = ("|".join(dict.fromkeys(names)) for names in zip(*types))
    fields = {"format": format_, "arch": gpu.arch or kind, "features": features, "compute": compute}
    return _TARGET.format(**fields, storage=storage, gpu=gpu, threads=THREADS)


def with_strict_floats(spirv: str, gpu: Gpu) -> str:
    """Unless it is told otherwise, a Vulkan driver may regroup arithmetic, and assume that no value is NaN,
    infinite or a negative zero. IREE has no option that tells it."""
    op = r"spirv\.F(?:Add|Sub|Mul|Div|Negate)\b"
    spirv = rewrite(
        rf"(= {op} %\w+(?:#\d+)?(?:, %\w+(?:#\d+)?)?) :", r"\1 {no_contraction} :", spirv, len(re.findall(op, spirv))
    )
    if not gpu.special_floats:
        return spirv
    modes = "".join(rf'spirv.ExecutionMode \1 "SignedZeroInfNanPreserve", {bits}\n' for bits in gpu.special_floats)
    spirv = rewrite(r'spirv\.ExecutionMode (@\w+) "LocalSize"', modes + r"\g<0>", spirv)
    # The mode is part of SPIR-V from version 1.4 on.
    return rewrite(r"requires #spirv\.vce<v1\.\d, \[", "requires #spirv.vce<v1.6, [SignedZeroInfNanPreserve, ", spirv)
