"""The kernels in the files of `EAGER_IREE_BUNDLES`, for the devices that they fit."""

import contextlib
import contextvars
import functools
import hashlib
import platform
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .. import config
from ..core.spec import Spec
from ..core.target import Gpu, Target
from ..errors import CompileError, EagerIREEError
from ..version import __version__
from . import bundle, fitness, installed
from .bundle import BadBundle, Bundle, BundledKernel, Section
from .key import generator_digest

_read = functools.cache(bundle.read)

_in_reserve = contextvars.ContextVar("in_reserve", default=False)


class Fit(NamedTuple):
    """A section that a device can run, and the target by which its kernels are launched there."""

    section: Section
    target: Target


@functools.lru_cache(maxsize=4096)
def spec_digest(spec: Spec) -> str:
    """A spec holds only strings, integers, booleans and None, which every Python prints alike."""
    return hashlib.sha256(repr(spec).encode()).hexdigest()


def target_record(target: Target) -> dict[str, Any]:
    return target._asdict() | {"gpu": target.gpu and target.gpu._asdict()}


def _target_of(record: dict[str, Any]) -> Target:
    def fields(found: dict[str, Any]) -> dict[str, Any]:
        return {name: tuple(value) if isinstance(value, list) else value for name, value in found.items()}

    return Target(**fields(record))._replace(gpu=record["gpu"] and Gpu(**fields(record["gpu"])))


def _outdated(found: Bundle) -> str | None:
    """Why this installation cannot launch the bundle's kernels, if it cannot."""
    if found.generator != generator_digest():
        other = "another build of " * (found.release == __version__)
        return (
            f"{other}eager_iree {found.release} made it, whose kernels are not those of this one ({__version__}). "
            "Record it again, or install the eager_iree that made it"
        )
    runtime = installed.version("iree-base-runtime")
    if found.iree.split(".")[:2] != runtime.split(".")[:2]:
        return f"IREE {found.iree} compiled it, and the runtime is {runtime}. Install iree-base-runtime=={found.iree}"
    return None


def _refuse(error: EagerIREEError) -> None:
    """Where the compilers can take a bundle's place, a mismatch costs only time."""
    if installed.missing_compilers():
        raise error
    warnings.warn(f"{error}. Kernels are compiled instead.", stacklevel=1)


@functools.cache
def _usable(path: Path) -> list[tuple[Section, Target]]:
    found = _read(path)
    if reason := _outdated(found):
        _refuse(BadBundle(path, reason))
        return []
    return [(section, _target_of(section.target)) for section in found.sections]


@functools.cache
def _fits(paths: tuple[Path, ...], device: Target) -> list[Fit]:
    fits, reasons = [], []
    for path in paths:
        for section, built in sorted(_usable(path), key=_demands, reverse=True):
            if reason := fitness.misfit(built, section.machine, section.features, device):
                reasons.append(f"{path} has {section.name}, but {reason}")
            else:
                fits.append(Fit(section, fitness.as_launched(built, device)))
    if reasons and not fits:
        advice = f"Record one with --target {name_for(device)}"
        _refuse(EagerIREEError(f"no bundle fits this {device.device} device: {'; '.join(reasons)}. {advice}"))
    return fits


def _demands(built: tuple[Section, Target]) -> tuple[object, ...]:
    """Of a file's targets that fit, the one that makes the most of the device comes first."""
    section, gpu = built[0], built[1].gpu or Gpu()
    return len(section.features), int(gpu.arch[3:] or 0), -len(gpu.without), len(gpu.special_floats), gpu.shared_bytes


def fits(device: Target) -> list[Fit]:
    """In the order of preference. Raises for a damaged file, and without the compilers for a mismatched one."""
    return _fits(config.bundle_paths(), device)


@contextlib.contextmanager
def opening_in_reserve() -> Iterator[None]:
    """A CPU that is opened within this may never be used. If no bundle is for a CPU, only its first kernel says so."""
    token = _in_reserve.set(True)
    try:
        yield
    finally:
        _in_reserve.reset(token)


def planned_target(device: Target) -> Target:
    """The target for which ops are to be lowered, so that they come to the kernels that were recorded."""
    targets = (built for path in config.bundle_paths() for _, built in _usable(path))
    if _in_reserve.get() and not device.is_gpu and all(built.is_gpu for built in targets):
        return device
    return next((fit.target for fit in fits(device)), device)


def find(spec: Spec, device: Target) -> tuple[BundledKernel, Target] | None:
    for section, target in fits(device):
        if (kernel := section.kernels.get(spec_digest(spec))) is not None:
            return kernel, target
    return None


def name_for(device: Target) -> str:
    """A target that this device runs."""
    if (gpu := device.gpu) is not None:
        lacks = ["without=" + "+".join(gpu.without)] * bool(gpu.without)
        floats = ["special_floats=" + "+".join(map(str, gpu.special_floats))] * bool(gpu.special_floats)
        vulkan = [*["with=f64"] * ("f64" not in gpu.without), *floats, f"shared_bytes={gpu.shared_bytes}"]
        return f"{device.device}:{','.join(([gpu.arch] if gpu.arch else vulkan) + lacks)}"
    if platform.machine() != "x86_64":
        return f"cpu:{platform.machine()}:generic"
    levels = {"v4": ["avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"], "v3": ["avx2", "fma", "bmi2", "f16c"]}
    level = next((name for name, needs in levels.items() if not fitness.lacking_features("x86_64", needs)), "v2")
    return f"cpu:x86-64-{level}"


def absence(device: Target) -> CompileError:
    """The error for a kernel that no bundle holds, where it cannot be compiled either."""
    name = next((fit.section.name for fit in fits(device)), None) or name_for(device)
    return CompileError(
        f"its kernel is in no bundle, and compiling it needs {installed.missing_compilers()}. To add it, run "
        f"`python -m eager_iree bundle --output FILE --target {name} script.py args...` where the compilers are, with "
        "inputs like these, and list FILE in EAGER_IREE_BUNDLES",
        "the search of the bundles",
    )
