"""What a kernel is compiled for."""

import functools
import hashlib
import platform
from pathlib import Path
from typing import NamedTuple


class Target(NamedTuple):
    """`flags` select the target in IREE. `identity` tells apart machines on which they mean different
    things, as ``host`` does."""

    device: str
    flags: tuple[str, ...]
    identity: str = ""

    @property
    def is_gpu(self) -> bool:
        return self.device != "cpu"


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
