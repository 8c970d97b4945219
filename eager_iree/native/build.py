"""Builds the core against the torch that is installed, and finds it again.

Its file is named for a hash of all that it depends on, so a stale one is never loaded. It is looked for beside this
module, where `eager-iree build` and a wheel put it, and then in the user's cache.
"""

import concurrent.futures
import contextlib
import fcntl
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

import torch

from .. import config, interrupts
from ..compat import torch as internals
from ..errors import EagerIREEError
from ..files import distrust, replace_atomically
from .interface import Core

BESIDE_PACKAGE = Path(__file__).parent
_SOURCES = BESIDE_PACKAGE / "src"
_NAME = "eager_iree_core"
_FLAGS = ("-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-pthread", "-pipe")
# GCC takes the spare room of a `c10::SmallVector` for uninitialised values.
_WARNINGS = ("-Wall", "-Wextra", "-Wno-unknown-warning-option", "-Wno-maybe-uninitialized")
# PyTorch's headers take longer than our code, so the files are compiled as two units, side by side.
_WITH_PYTHON_BINDINGS = ("module.cpp", "tensor.cpp", "device_module.cpp")
# The version of the executable-library ABI by which each release of IREE calls its kernels.
_ABI_VERSIONS = {"3.14": 6}
# It ends a compiler's processes once this one has closed their input, as it does by dying.
_WATCHED = 'exec 3<&0; (read _ <&3; kill -9 0) >/dev/null 2>&1 & exec "$@" </dev/null'
_INSTALL = "install g++ 11 or later and Python's headers (on Debian: g++ and python3-dev)"


class Unavailable(EagerIREEError):
    """The core cannot be built or loaded. The message says what to do."""


def _extra_flags() -> list[str]:
    return shlex.split(os.environ.get("EAGER_IREE_CXXFLAGS", ""))


@functools.cache
def file_name() -> str:
    digest = hashlib.sha256(repr((_FLAGS, _extra_flags(), internals.build_identity())).encode())
    for path in sorted(_SOURCES.iterdir()):
        digest.update(path.name.encode() + path.read_bytes())
    return f"{_NAME}-{digest.hexdigest()[:20]}{sysconfig.get_config_var('EXT_SUFFIX')}"


def find() -> Path | None:
    if (BESIDE_PACKAGE / file_name()).is_file():
        return BESIDE_PACKAGE / file_name()
    cached = config.native_directory() / file_name()
    with contextlib.suppress(OSError):
        if not (distrust(cached.stat()) or distrust(cached.parent.stat())):
            return cached
    return None


def load() -> Core:
    """Raises `Unavailable`."""
    path = find() or interrupts.interruptible(lambda: build(config.native_directory()))
    spec = importlib.util.spec_from_file_location(_NAME, path)
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise Unavailable(f"{path} does not load: {error}. Delete it to have it built again.") from None
    release = ".".join(importlib.metadata.version("iree-base-runtime").split(".")[:2])
    if _ABI_VERSIONS.get(release) != module.ABI_VERSION:
        raise Unavailable(f"it cannot call the kernels of IREE {release}: install IREE {' or '.join(_ABI_VERSIONS)}")
    return cast(Core, module)


def build(directory: Path, werror: bool = False) -> Path:
    """Any number of processes may call it at once: one builds, and the others wait. Raises `Unavailable`."""
    if sys.platform != "linux":
        raise Unavailable("it is built only on Linux")
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(compiler[0]) or not Path(sysconfig.get_path("include"), "Python.h").is_file():
        raise Unavailable(f"{_INSTALL}, or set EAGER_IREE_NATIVE=0")
    path = directory / file_name()
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if directory != BESIDE_PACKAGE and (problem := distrust(directory.stat())):
            raise PermissionError(problem)
        with _exclusively(directory):
            if not path.is_file() or (directory != BESIDE_PACKAGE and distrust(path.stat())):
                progress = f"eager_iree: building its native core for torch {torch.__version__} (once, under a minute)"
                print(progress, file=sys.stderr, flush=True)
                replace_atomically(path, _compile(compiler + ["-Werror"] * werror), mode=0o644)
    except OSError as error:
        raise Unavailable(f"it cannot be kept in {directory}: {error}. Set XDG_CACHE_HOME to another place.") from None
    return path


def install(werror: bool = False) -> Path:
    """Builds it beside the package, in place of any older one; or in the user's cache if that is read-only."""
    if not os.access(BESIDE_PACKAGE, os.W_OK):
        return find() or build(config.native_directory(), werror)
    path, found = BESIDE_PACKAGE / file_name(), find()
    if found is None or werror:
        found = build(BESIDE_PACKAGE, werror)
    if found != path:
        replace_atomically(path, found.read_bytes(), mode=0o644)
    for stale in set(BESIDE_PACKAGE.glob(f"{_NAME}-*")) - {path}:
        stale.unlink(missing_ok=True)
    return path


@contextlib.contextmanager
def _exclusively(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _compile(compiler: Sequence[str]) -> bytes:
    """Every file that it makes is in memory and has no name, so a build that is killed leaves nothing."""
    root = Path(torch.__file__).parent
    flags = [
        *compiler,
        *_FLAGS,
        *_WARNINGS,
        *_extra_flags(),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
    ]
    headers = ["-iquote", str(_SOURCES), "-isystem", str(root / "include"), "-isystem", sysconfig.get_path("include")]
    rest = sorted(path.name for path in _SOURCES.glob("*.cpp") if path.name not in _WITH_PYTHON_BINDINGS)
    with contextlib.ExitStack() as stack:

        def nameless() -> str:
            descriptor = os.memfd_create(_NAME)
            stack.callback(os.close, descriptor)
            return f"/proc/{os.getpid()}/fd/{descriptor}"

        units, library = {nameless(): _WITH_PYTHON_BINDINGS, nameless(): rest}, nameless()
        included = {out: [word for name in names for word in ("-include", name)] for out, names in units.items()}
        _run([[*flags, *headers, *names, "-c", "-xc++", os.devnull, "-o", out] for out, names in included.items()])
        libraries = [f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
        _run([[*flags, "-shared", *units, *libraries, "-o", library]])
        return Path(library).read_bytes()


def _run(commands: Sequence[Sequence[str]]) -> None:
    def run(command: Sequence[str]) -> subprocess.CompletedProcess[str]:
        watched = ["sh", "-c", _WATCHED, "sh", *command]
        return subprocess.run(watched, stdin=alive, capture_output=True, errors="replace", start_new_session=True)

    alive, lifeline = os.pipe()
    with concurrent.futures.ThreadPoolExecutor(len(commands)) as threads:
        try:
            finished = list(threads.map(run, commands))
        finally:
            os.close(lifeline)
    os.close(alive)
    for done in finished:
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "error" in line] or done.stderr.splitlines()
            raise Unavailable("\n".join([f"{commands[0][0]} failed; {_INSTALL}.", *errors[:8]]))
