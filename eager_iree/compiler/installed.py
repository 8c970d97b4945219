"""Which of torch-mlir and IREE this environment has. A deployment may have IREE's runtime alone."""

import functools
import importlib.metadata
import importlib.util

from ..errors import EagerIREEError

_COMPILERS = {"torch-mlir": "torch_mlir", "iree-base-compiler": "iree.compiler"}


def version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _importable(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


@functools.cache
def missing_compilers() -> str:
    """The names of those that are missing, joined for a message."""
    return " and ".join(package for package, module in _COMPILERS.items() if not _importable(module))


def need_compilers(purpose: str) -> None:
    if missing := missing_compilers():
        raise EagerIREEError(f"{purpose} needs {missing}, which this environment lacks: bundles do not replace them")
