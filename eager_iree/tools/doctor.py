"""Reports the versions in use, each device with its target and a kernel's run on it, and the cache."""

import argparse
import platform
import textwrap

import torch

from .. import config, native
from ..backends.drivers import open_driver
from ..compiler import bundled, installed
from ..compiler.cache import disk_cache
from ..errors import DeviceUnavailableError, EagerIREEError
from ..runtime.gpu.discovery import list_gpus
from ..tensor.moves import unwrap, wrap
from ..version import __version__

_PACKAGES = ("torch-mlir", "iree-base-compiler", "iree-base-runtime", "numpy")


def _show(label: str, text: object, depth: int = 1) -> None:
    first, *rest = str(text).splitlines() or [""]
    print(f"{'  ' * depth + label:<21} {first}", *(" " * 22 + line for line in rest), sep="\n")


def _check(name: str) -> bool:
    """Opens a device, and runs a product and a sum whose results are exact."""
    try:
        device = open_driver(name)
        fits = bundled.fits(device.target)
    except EagerIREEError as error:
        _show(name, f"FAILED: {error}")
        return False
    _show(name, device.description)
    gpu = device.target.gpu
    settings = device.target.flags if gpu is None else [f"{key}={value}" for key, value in gpu._asdict().items()]
    _show("target", textwrap.fill(" ".join(settings).replace(", ", ","), 96, break_on_hyphens=False), 2)
    for section, _ in fits:
        _show("bundled", f"{len(section.kernels):,} kernels for {section.name}", 2)
    if installed.missing_compilers():
        _show(
            "kernel",
            "not tried, since the compilers are not installed" if fits else "FAILED: no compilers, no bundle",
            2,
        )
        return bool(fits)
    x = torch.arange(33 * 70, dtype=torch.float32, device="cpu").reshape(33, 70) % 7
    try:
        with config.options(strict=True):
            y = wrap(x, name)
            problem = None if torch.equal(unwrap((y @ y.t()).sum(1)), (x @ x.t()).sum(1)) else "the result is wrong"
    except EagerIREEError as error:
        problem = str(error)
    _show("kernel", "ok" if problem is None else f"FAILED: {problem}", 2)
    return problem is None


def _check_all() -> list[bool]:
    results = [_check("cpu")]
    for kind in "vulkan", "cuda":
        try:
            count = len(list_gpus(kind))
        except DeviceUnavailableError as error:
            _show(kind, f"absent: {error}")
        else:
            results += [_check(f"{kind}:{index}") for index in range(count)]
    return results


def main(argv: list[str]) -> int:
    """Returns 1 if a device that is present, or that was named, does not work."""
    parser = argparse.ArgumentParser(prog="python -m eager_iree doctor", description=__doc__)
    parser.add_argument("devices", nargs="*", help="the devices to check (default: all that are present)")
    names = parser.parse_args(argv).devices
    print("Versions")
    _show("python", f"{platform.python_version()} on {platform.platform()}")
    _show("torch", torch.__version__)
    _show("eager_iree", __version__)
    for package in _PACKAGES:
        _show(package, installed.version(package))
    core = native.load()
    print("Native core")
    _show("in use", f"no: {native.absence}" if core is None else core.__file__)
    print("Devices")
    _show("default", config.default_device())
    results = [_check(name) for name in names] if names else _check_all()
    print("Cache", textwrap.indent(str(disk_cache().info()), "  "), sep="\n")
    return 0 if all(results) else 1
