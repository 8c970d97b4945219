"""The key of a compiled kernel: all that its code depends on."""

import functools
import hashlib
from pathlib import Path
from typing import NamedTuple

from ..core.source import AtenSource
from ..core.spec import Spec
from ..core.target import Target
from . import installed

_PACKAGES = ("torch-mlir", "iree-base-compiler", "iree-base-runtime")
# By the kind of source, the files of this package that a worker compiles it with.
_GENERATORS = {
    Spec: ("core/elements.py", "core/spec.py", "compiler/jobs.py", "compiler/toolchain.py", "kernels/**/*.py"),
    AtenSource: ("compiler/stock_jobs.py", "compiler/toolchain.py"),
}
# It describes a GPU to IREE.
_GPU_GENERATORS = ("kernels/gpu/module.py", "kernels/gpu/team.py")


class Key(NamedTuple):
    """Op rules and importers are not part of it, since all that they decide is in the source.

    Attributes:
        source: the compiler's input.
        target: the device, the machine where ``host`` is the target, and IREE's flags, the user's included.
        owner: who asked for it: a backend's class, whose `compile` may differ from another's.
        generator: a digest of the code that turns such a source into IREE's input.
        packages: the versions of torch-mlir and IREE. A worker never imports PyTorch.
    """

    source: str
    target: str
    owner: str
    generator: str
    packages: str

    @property
    def symbol(self) -> str:
        """The kernel's name in its module and in the cache."""
        return "k" + hashlib.sha256("\n".join(self).encode()).hexdigest()[:40]


def key_for(source: Spec | AtenSource, target: Target | None, owner: str) -> Key:
    """Without a `target`, the key of what torch-mlir alone makes of the source."""
    files = _GENERATORS[type(source)] + (_GPU_GENERATORS if target and target.is_gpu else ())
    if isinstance(source, AtenSource) and (target is None or source.pipeline != "op"):
        files += ("compiler/overwriting.py",)
    return Key(repr(source), repr(target), owner, _digest(files), _versions())


def generator_digest() -> str:
    """Stands for all that this package decides about a tuned kernel's code, its target and the way to launch it."""
    return _digest((*_GENERATORS[Spec], "core/target.py"))


@functools.cache
def _digest(patterns: tuple[str, ...]) -> str:
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for pattern in patterns:
        for path in sorted(package.glob(pattern)):
            digest.update(path.read_bytes().replace(b"\r\n", b"\n"))  # Git may have changed the ends of lines.
    return digest.hexdigest()


@functools.cache
def _versions() -> str:
    return " ".join(map(installed.version, _PACKAGES))
