"""Options and environment variables."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from .errors import EagerIREEError

log = logging.getLogger("eager_iree")

LOWERINGS = ("tuned", "upstream")
BUNDLES = "EAGER_IREE_BUNDLES"

_SWITCH_VALUES = dict.fromkeys(("", "0", "false", "no", "off"), False)
_SWITCH_VALUES |= dict.fromkeys(("1", "true", "yes", "on"), True)


def _switch(name: str, default: str = "0") -> bool:
    value = os.environ.get(name, "").strip() or default
    if value.strip().lower() not in _SWITCH_VALUES:
        raise EagerIREEError(f"{name}={value!r} is not a switch: use 1 or 0")
    return _SWITCH_VALUES[value.strip().lower()]


def _amount(name: str, default: int, unit: str, least: int) -> int:
    value = os.environ.get(name, "").strip() or str(default)
    if not value.isdecimal() or not least <= int(value) <= 10**9:
        raise EagerIREEError(f"{name}={value!r} is not valid: use a whole number of {unit}, from {least}")
    return int(value)


def debug_level() -> int:
    """0: silent. 1: each compile, with its cause, and each fallback. 2: each op as well."""
    value = os.environ.get("EAGER_IREE_DEBUG", "").strip().lower()
    if value.isdecimal():
        return int(value)
    if value in _SWITCH_VALUES:
        return int(_SWITCH_VALUES[value])
    raise EagerIREEError(f"EAGER_IREE_DEBUG={value!r} is not a level: use 0, 1 or 2")


def start_logging() -> None:
    level = debug_level()
    if level and not log.handlers:
        handler = logging.StreamHandler(sys.stderr)
        handler.setFormatter(logging.Formatter("[eager_iree] %(message)s"))
        log.addHandler(handler)
        log.setLevel(logging.INFO if level == 1 else logging.DEBUG)
        log.propagate = False


def default_device() -> str:
    return os.environ.get("EAGER_IREE_DEVICE", "").strip() or "cpu"


def default_lowering() -> str:
    value = os.environ.get("EAGER_IREE_LOWERING", "").strip() or "tuned"
    if value not in LOWERINGS:
        raise EagerIREEError(f"EAGER_IREE_LOWERING={value!r} is not a lowering: use {' or '.join(LOWERINGS)}")
    return value


def cache_directory() -> Path:
    chosen = os.environ.get("EAGER_IREE_CACHE_DIR")
    if chosen:
        return Path(chosen).expanduser().absolute()
    return _user_cache() / "eager_iree"


def bundle_paths() -> tuple[Path, ...]:
    names = os.environ.get(BUNDLES, "").split(os.pathsep)
    return tuple(Path(os.path.expanduser(name)) for name in names if name.strip())


def _user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def native_directory() -> Path:
    """Where the native core is built on first use. Emptying the kernel cache does not touch it."""
    return _user_cache() / "eager_iree_native"


def uses_native_core() -> bool:
    return _switch("EAGER_IREE_NATIVE", default="1")


def cache_limit() -> int:
    """The most bytes that the disk cache may hold."""
    return _amount("EAGER_IREE_CACHE_MB", 1024, "mebibytes", least=0) << 20


def compile_timeout() -> int:
    """The longest that one step of a compile may take, in seconds."""
    return _amount("EAGER_IREE_COMPILE_TIMEOUT", 300, "seconds", least=1)


class Settings:
    """One thread's options, and the `error` of a deferred op that it has yet to raise."""

    __slots__ = ("error", "fuse", "strict")

    def __init__(self) -> None:
        self.strict = _switch("EAGER_IREE_STRICT")
        self.fuse = _switch("EAGER_IREE_FUSE")
        self.error: Exception | None = None


_thread = threading.local()


def settings() -> Settings:
    try:
        return _thread.settings
    except AttributeError:
        _thread.settings = Settings()
        return _thread.settings


@contextlib.contextmanager
def options(strict: bool | None = None, fuse: bool | None = None) -> Iterator[None]:
    """Sets options for this thread, backward passes included. An option left out keeps its value.

    `strict` raises `UnsupportedOpError` instead of running an op in PyTorch. `fuse` defers ops, and
    fuses them into fewer kernels.
    """
    for name, value in (("strict", strict), ("fuse", fuse)):
        if value is not None and not isinstance(value, bool):
            raise ValueError(f"{name} must be True or False, not {value!r}")
    current = settings()
    before = current.strict, current.fuse
    try:
        current.strict = before[0] if strict is None else strict
        current.fuse = before[1] if fuse is None else fuse
        yield
    finally:
        current.strict, current.fuse = before
