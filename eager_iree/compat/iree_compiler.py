"""Every use of a private name of IREE's compiler. Only workers import it."""

import ctypes
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from iree.compiler.api import Invocation


def bundled_tool(name: str) -> Path | None:
    """One of the programs in the compiler's wheel, found without loading the compiler."""
    package = importlib.util.find_spec("iree.compiler")
    if package is None or package.origin is None:
        return None
    path = Path(package.origin).with_name("_mlir_libs") / name
    return path if path.exists() else None


def set_phases(invocation: "Invocation", start: str, stop: str) -> None:
    """`--compile-from` and `--compile-to`, which the Python API leaves out of the C API. Either may be empty."""
    from iree.compiler.api import ctypes_dl

    for end, phase in (("From", start), ("To", stop)):
        if phase:
            setter = getattr(ctypes_dl._dylib, f"ireeCompilerInvocationSetCompile{end}Phase")
            setter.argtypes, setter.restype = [ctypes.c_void_p, ctypes.c_char_p], None
            setter(invocation._inv_p, phase.encode())
