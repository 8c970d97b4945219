"""The kernel cache on disk.

An entry is a checksum, a line of JSON and an IREE module (none, for a remembered failure). Kernels
that were compiled together are hard links to one file.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

from ..config import cache_directory
from ..graph.spec import Spec
from .target import Target

_MAGIC = b"eager_iree kernel\n"
_SUFFIX = ".kernel"
_DIGEST_BYTES = 32


class Entry(NamedTuple):
    """`failure` holds a failed stage's name, input and command, and the compiler's message."""

    symbols: list[str]
    module: bytes
    failure: list[str] | None = None


@functools.cache
def _toolchain_identity() -> str:
    digest = hashlib.sha256()
    compiler = Path(__file__).parent
    sources = [compiler / name for name in ("../graph/spec.py", "importer.py", "jobs.py", "toolchain.py")]
    for path in sources + sorted(compiler.glob("codegen/*.py")):
        digest.update(path.read_bytes())
    for package in ("torch", "torch-mlir", "iree-base-compiler", "iree-base-runtime"):
        digest.update(importlib.metadata.version(package).encode())
    return digest.hexdigest()


def symbol_for(spec: Spec, target: Target, backend: str) -> str:
    """A kernel's name in its module and in the cache: a hash of all that its code depends on.

    Op rules are not part of it, since all that they decide is in the spec.
    """
    parts = (repr(spec), repr(target), backend, _toolchain_identity())
    return "k" + hashlib.sha256("\n".join(parts).encode()).hexdigest()[:40]


class DiskCache:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._warned = False
        self._last_written: tuple[Entry, Path] | None = None

    def _path(self, symbol: str) -> Path:
        return self.directory / (symbol + _SUFFIX)

    def read(self, symbol: str) -> Entry | None:
        """The entry, or None if it is missing or damaged."""
        try:
            data = self._path(symbol).read_bytes()
        except OSError:
            return None
        start = len(_MAGIC) + _DIGEST_BYTES
        if data[:start] != _MAGIC + hashlib.sha256(data[start:]).digest():
            return None
        header, _, module = data[start:].partition(b"\n")
        symbols, failure = json.loads(header)
        return Entry(symbols, module, failure) if symbol in symbols else None

    def write(self, symbol: str, entry: Entry) -> None:
        try:
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self._link(symbol, entry):
                self._create(symbol, entry)
        except OSError as error:
            if not self._warned:
                self._warned = True
                warnings.warn(f"kernels are not being cached in {self.directory}: {error}", stacklevel=1)

    def _link(self, symbol: str, entry: Entry) -> bool:
        last = self._last_written
        if last is not None and last[0] == entry:
            with contextlib.suppress(OSError):
                os.link(last[1], self._path(symbol))
                return True
        return False

    def _create(self, symbol: str, entry: Entry) -> None:
        payload = json.dumps([entry.symbols, entry.failure]).encode() + b"\n" + entry.module
        descriptor, temporary = tempfile.mkstemp(dir=self.directory, suffix=".partial")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_MAGIC + hashlib.sha256(payload).digest() + payload)
            os.replace(temporary, self._path(symbol))
        finally:
            Path(temporary).unlink(missing_ok=True)
        self._last_written = entry, self._path(symbol)


_open = functools.cache(DiskCache)


def disk_cache() -> DiskCache:
    return _open(cache_directory())
