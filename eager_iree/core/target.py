"""What a kernel is compiled for."""

import functools
import hashlib
import os
import platform
from pathlib import Path
from typing import NamedTuple

# The largest workgroup that every Vulkan device must allow.
THREADS = 128
# The most buffers that IREE binds to a kernel: its CUDA driver has a limit, and so has its HAL module.
MAX_BINDINGS = {"cuda": 16, "vulkan": 32}


class Gpu(NamedTuple):
    """What kernels may count on in a GPU. The defaults are those of every CUDA device.

    `without` names the types that it lacks, of ``f64``, ``i16`` and ``i8``. `loop_limit`, unless it is 0, is the
    number of loop iterations after which its driver silently ends a thread's loops. `special_floats` are the
    widths for which a Vulkan driver can be told to keep NaN, infinities and signed zeros.
    """

    arch: str = ""
    without: tuple[str, ...] = ()
    subgroup_size: int = 32
    shared_bytes: int = 48 << 10
    max_bindings: int = MAX_BINDINGS["cuda"]
    max_buffer_bytes: int = 1 << 62
    loop_limit: int = 0
    index_bits: int = 64
    special_floats: tuple[int, ...] = ()


class Target(NamedTuple):
    """`flags` select the target in IREE. `identity` tells apart machines on which they mean different
    things, as ``host`` does."""

    device: str
    flags: tuple[str, ...]
    identity: str = ""
    gpu: Gpu | None = None

    @property
    def is_gpu(self) -> bool:
        return self.gpu is not None


def merged_flags(ours: tuple[str, ...], theirs: tuple[str, ...]) -> tuple[str, ...]:
    """Both sets of flags, without those of `ours` that `theirs` set again."""
    names = {flag.lstrip("-").partition("=")[0] for flag in theirs}
    if "iree-llvmcpu-target-triple" in names:  # Our choice of processor is for this machine's architecture.
        names.add("iree-llvmcpu-target-cpu")
    return (*(flag for flag in ours if flag.lstrip("-").partition("=")[0] not in names), *theirs)


@functools.cache
def _host_identity() -> str:
    try:
        first = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    except OSError:
        return f"{platform.node()} {platform.machine()} {platform.processor()}"
    fields = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU implementer", "CPU part")
    return hashlib.sha256("".join(line for line in first if line.startswith(fields)).encode()).hexdigest()


def cpu_target(cpu: str = "host") -> Target:
    flags = (
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        f"--iree-llvmcpu-target-cpu={cpu}",
    )
    return Target("cpu", flags, _host_identity() if cpu == "host" else "")


def gpu_target(kind: str, gpu: Gpu) -> Target:
    """`kind` is ``vulkan`` or ``cuda``."""
    return Target(kind, (f"--iree-hal-target-device={kind}",), gpu=gpu)


def override_variable(kind: str) -> str:
    return f"EAGER_IREE_{kind.upper()}_TARGET"


def override(kind: str) -> str:
    """What the user has put in place of the target that a kind of device reports."""
    return os.environ.get(override_variable(kind), "").strip()
