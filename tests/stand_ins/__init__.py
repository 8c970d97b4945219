"""Stand-ins for GPU drivers. They are simulations: they show what a driver would be asked, and never its speed."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

from eager_iree import config

_LIBRARIES = {
    "cuda": ("libcuda.so.1", ("cuda_driver.cpp", "ptx_parser.cpp", "ptx_instructions.cpp", "ptx_machine.cpp")),
    "vulkan": ("libvulkan.so.1", ("vulkan_loader.cpp",)),
}
KINDS = tuple(_LIBRARIES)


def build(kind):
    """The directory that holds a stand-in's library, which is built on first use."""
    name, files = _LIBRARIES[kind]
    here = Path(__file__).parent
    sources = [here / file for file in files]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in [*sources, here / "ptx.h"])).hexdigest()
    directory = config.native_directory() / f"stand-in-{kind}-{digest[:16]}"
    if not (directory / name).exists():
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory) as scratch:
            # As one unit, the standard library's headers are read once.
            unit = "".join(f'#include "{source}"\n' for source in sources)
            flags = ["-std=c++17", "-O1", "-Wall", "-Werror", "-ffp-contract=off", "-shared", "-fPIC"]
            command = [os.environ.get("CXX", "c++"), *flags, f"-Wl,-soname,{name}", "-xc++", "-", "-ldl", "-o", name]
            subprocess.run(command, input=unit, text=True, cwd=scratch, check=True)
            os.replace(Path(scratch, name), directory / name)
    return directory


def _real_vulkan_loader():
    ctypes.CDLL("libvulkan.so.1")
    return next(word for word in Path("/proc/self/maps").read_text().split() if "/libvulkan.so" in word)


def environment(kind):
    """The variables that make a new process find the stand-in in place of the driver."""
    variables = {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(build(kind)), os.getenv("LD_LIBRARY_PATH")]))}
    if kind == "vulkan":
        variables["STAND_IN_VULKAN_LOADER"] = os.getenv("STAND_IN_VULKAN_LOADER") or _real_vulkan_loader()
    return variables


class CudaCounts(ctypes.Structure):
    """What the CUDA stand-in has seen; `Counts` in ptx.h explains the fields."""

    _fields_ = [
        (name, ctypes.c_uint64)
        for name in ("launches", "workgroups", "steps", "depth", "sectors", "shared_bytes", "bytes_in_use", "misuses")
    ]

    @classmethod
    def live(cls):
        """This process's counts, which may be set. Raises `OSError` or `ValueError` unless it is on the stand-in."""
        return cls.in_dll(ctypes.CDLL("libcuda.so.1"), "stand_in_counts")
