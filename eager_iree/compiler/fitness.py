"""Whether code that was compiled for one target runs on another."""

import functools
import platform
from collections.abc import Iterable
from pathlib import Path

from ..core.target import Gpu, Target

_HOST = "--iree-llvmcpu-target-cpu=host"
_CHOICE_OF_CPU = ("--iree-llvmcpu-target-cpu", "--iree-llvmcpu-target-triple")

# LLVM's features that Linux has another name for, once punctuation is left out.
_LINUX_NAMES = {
    "x86_64": {"sse3": "pni", "bmi": "bmi1", "lzcnt": "abm", "crc32": "sse42", "sahf": "lahflm", "pclmul": "pclmulqdq"}
    | {"prfchw": "3dnowprefetch", "avx10.1": "avx512fp16"}
    | dict.fromkeys(("egpr", "ccmp", "cf", "jmpabs", "ndd", "nf", "ppx", "push2pop2", "zu"), "apx"),
    "aarch64": {"neon": "asimd", "fp-armv8": "fp", "fullfp16": "asimdhp", "fp16fml": "asimdfhm", "dotprod": "asimddp"}
    | {"rdm": "asimdrdm", "complxnum": "fcma", "lse": "atomics", "rcpc": "lrcpc", "rcpc-immo": "ilrcpc"}
    | {"fptoint": "frint", "crc": "crc32"},
}
# Features that every such processor has, or that LLVM uses only when a program asks for them by name. Virtual machines
# hide many of these.
_NEVER_NEEDED = frozenset(
    """
    64bit x87 mmx cx8 cx16 fxsr adx aes vaes kl widekl sha sha512 sm3 sm4 rdrnd rdseed rdpid rdpru fsgsbase invpcid pku
    shstk sgx pconfig ptwrite mwaitx waitpkg clzero clflushopt clwb cldemote wbnoinvd xsave xsavec xsaveopt xsaves rtm
    tsxldtrk serialize hreset uintr enqcmd movdiri movdir64b movrs prefetchi usermsr raoint cmpccxadd lwp
    avx512vp2intersect
    reserve-x18 ccidx ete trbe spe spe-eef perfmon ras ssbs sb predres mte rand pauth fpac jsconv sha2 dit bti flagm
    sve-aes sve-sha3 sve-sm4 wfxt
    """.split()
)


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name))


@functools.cache
def _host_features() -> frozenset[str]:
    try:
        lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    except OSError:
        return frozenset()
    listed = (line.partition(":")[2].split() for line in lines if line.startswith(("flags", "Features")))
    return frozenset(_plain(name) for names in listed for name in names)


def lacking_features(machine: str, features: Iterable[str]) -> list[str]:
    """Those of LLVM's `features` that kernels may use, and this processor does not report."""
    names = _LINUX_NAMES.get(machine, {})
    # Arm's "v8.2a" and its like stand for features that are listed too.
    needed = (name for name in features if name not in _NEVER_NEEDED and not name.startswith(("v8", "v9")))
    return sorted(name for name in needed if _plain(names.get(name, name)) not in _host_features())


def _options(target: Target) -> set[str]:
    return {flag for flag in target.flags if not flag.startswith(_CHOICE_OF_CPU)}


def misfit(built: Target, machine: str, features: Iterable[str], device: Target) -> str | None:
    """Why code for `built`, which on a CPU needs this `machine` and these `features`, is not for `device`."""
    if built.device != device.device:
        return f"it is for a {built.device} device"
    if differing := _options(built) ^ _options(device):
        return f"it differs in IREE's flags {' '.join(sorted(differing))}"
    if built.gpu is not None and device.gpu is not None:
        return _gpu_misfit(built.gpu, device.gpu)
    if machine != platform.machine():
        return f"it is for {machine} processors"
    if _HOST not in device.flags and built.flags != device.flags:
        return f"the device was set to {' '.join(flag for flag in device.flags if flag.startswith(_CHOICE_OF_CPU))}"
    if built.identity and built.identity == device.identity:
        return None
    lacking = lacking_features(machine, features)
    return f"this processor lacks {', '.join(lacking)}" if lacking else None


# A GPU's limits that are checked, or kept to, at each launch. No code depends on them.
_AT_LAUNCH = ("max_bindings", "max_buffer_bytes", "loop_limit", "subgroup_size")
# For what code does depend on, whether a device with the second value runs code for the first.
_SUFFICES = {
    "arch": lambda built, found: int(built[3:] or 0) <= int(found[3:] or 0),
    "without": lambda built, found: set(built) >= set(found),
    "shared_bytes": lambda built, found: built <= found,
    "special_floats": lambda built, found: set(built) <= set(found),
}


def _gpu_misfit(built: Gpu, device: Gpu) -> str | None:
    """A property that has no rule here must be equal."""
    for name, wanted, found in zip(Gpu._fields, built, device):
        if wanted != found and name not in _AT_LAUNCH and not (name in _SUFFICES and _SUFFICES[name](wanted, found)):
            return f"it is for a GPU with {name}={wanted!r}, and this one has {name}={found!r}"
    return None


def as_launched(built: Target, device: Target) -> Target:
    """The target by which to plan and launch code for `built` on a `device` that it fits."""
    if built.gpu is None or device.gpu is None:
        return built
    return built._replace(gpu=built.gpu._replace(**{name: getattr(device.gpu, name) for name in _AT_LAUNCH}))
