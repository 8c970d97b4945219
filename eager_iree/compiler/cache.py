"""The kernel cache on disk.

An entry is a checksum, a line of JSON and an IREE module (none, for a remembered failure). Kernels
that were compiled together are hard links to one file, whose modification time is their last use.

Entries are machine code, so only a directory and files that no other user can write are trusted.
"""

import contextlib
import functools
import hashlib
import json
import os
import stat
import time
import warnings
from pathlib import Path
from typing import NamedTuple

from ..config import cache_directory, cache_limit
from ..files import PARTIAL, distrust, replace_atomically

_MAGIC = b"eager_iree kernel\n"
_SUFFIX = ".kernel"
_DIGEST_BYTES = 32
# Eviction frees this share of the limit beyond what it must, and is due after as much has been written.
_HEADROOM = 0.1
# A partial file of this age was left by a process that died.
_ABANDONED_SECONDS = 3600


class Entry(NamedTuple):
    """`failure` holds a failed stage's name, input and command, and the compiler's message."""

    symbols: list[str]
    module: bytes
    failure: list[str] | None = None


class CacheInfo(NamedTuple):
    """`problem` says why the directory is not in use, if it is not."""

    directory: Path
    kernels: int
    nbytes: int
    limit: int
    problem: str | None

    def __str__(self) -> str:
        size = f"{self.nbytes / 2**20:,.1f} MiB of at most {self.limit / 2**20:,.1f} MiB"
        rows = {"directory": self.directory, "kernels": self.kernels, "size": size, "not in use": self.problem}
        return "\n".join(f"{name:<10} {value}" for name, value in rows.items() if value is not None)


class _File(NamedTuple):
    last_use: float
    nbytes: int
    names: list[str]


def _open_in_place(path: str, flags: int) -> int:
    """Neither follows a link nor waits on a pipe."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):  # Another process was quicker.
        os.unlink(path)


class DiskCache:
    """Any number of processes may share one. If it cannot be used, it warns once and stores nothing."""

    def __init__(self, directory: Path, limit: int) -> None:
        self.directory, self.limit = directory, limit
        self._problem: str | None = None
        self._warned = False
        self._last_written: tuple[Entry, Path] | None = None
        self._room = 0.0

    def _path(self, symbol: str) -> Path:
        return self.directory / (symbol + _SUFFIX)

    def _prepare(self) -> bool:
        """Makes the directory if it is missing, and says whether it may be used."""
        try:
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            problem = distrust(self.directory.stat())
        except OSError as error:
            problem = str(error)
        self._problem = self._problem or problem
        return problem is None

    def warn_if_unusable(self) -> None:
        """Writes fail on the pool's threads, where a warning would miss the user's filters and handlers."""
        if self._problem is not None and not self._warned:
            self._warned = True
            message = f"kernels are not being cached in {self.directory}: {self._problem}"
            warnings.warn(f"{message}. Set EAGER_IREE_CACHE_DIR to use another directory.", stacklevel=1)

    def read(self, symbol: str) -> Entry | None:
        """The entry, or None if it is missing, damaged or not to be trusted."""
        data = self._load(self._path(symbol)) if self._prepare() else b""
        start = len(_MAGIC) + _DIGEST_BYTES
        if data[:start] != _MAGIC + hashlib.sha256(data[start:]).digest():
            return None
        header, _, module = data[start:].partition(b"\n")
        try:
            symbols, failure = json.loads(header)
            return Entry(symbols, module, failure) if symbol in symbols else None
        except (ValueError, TypeError):
            return None

    @staticmethod
    def _load(path: Path) -> bytes:
        data = b""
        with contextlib.suppress(OSError), open(path, "rb", opener=_open_in_place) as file:
            status = os.fstat(file.fileno())
            if stat.S_ISREG(status.st_mode) and distrust(status) is None:
                data = file.read()
                os.utime(file.fileno())
        return data

    def write(self, symbol: str, entry: Entry) -> None:
        try:
            if self._prepare() and not self._link(symbol, entry):
                self._room -= self._create(symbol, entry)
                if self._room < 0:
                    self._evict()
        except OSError as error:
            self._problem = self._problem or str(error)

    def _link(self, symbol: str, entry: Entry) -> bool:
        last = self._last_written
        if last is not None and last[0] == entry:
            with contextlib.suppress(OSError):
                os.link(last[1], self._path(symbol))
                return True
        return False

    def _create(self, symbol: str, entry: Entry) -> int:
        payload = json.dumps([entry.symbols, entry.failure]).encode() + b"\n" + entry.module
        data = _MAGIC + hashlib.sha256(payload).digest() + payload
        replace_atomically(self._path(symbol), data)
        self._last_written = entry, self._path(symbol)
        return len(data)

    def _files(self, suffix: str) -> list[_File]:
        """Least recently used first. Links to one file count once."""
        files: dict[int, _File] = {}
        for path in self.directory.glob("*" + suffix):
            with contextlib.suppress(FileNotFoundError):
                status = path.lstat()
                if not stat.S_ISDIR(status.st_mode):
                    files.setdefault(status.st_ino, _File(status.st_mtime, status.st_size, [])).names.append(str(path))
        return sorted(files.values())

    def _evict(self) -> None:
        files = self._files(_SUFFIX)
        excess = sum(file.nbytes for file in files) - self.limit * (1 - _HEADROOM)
        doomed = [file for file in self._files(PARTIAL) if time.time() - file.last_use > _ABANDONED_SECONDS]
        for file in files:
            if excess > 0:
                doomed.append(file)
                excess -= file.nbytes
        for file in doomed:
            for name in file.names:
                _remove(name)
        self._room = self.limit * _HEADROOM

    def info(self) -> CacheInfo:
        files = self._files(_SUFFIX)
        problem = distrust(self.directory.stat()) if self.directory.is_dir() else None
        kernels, nbytes = sum(len(file.names) for file in files), sum(file.nbytes for file in files)
        return CacheInfo(self.directory, kernels, nbytes, self.limit, problem)

    def clear(self) -> int:
        """Removes every entry, and no other file. Returns how many kernels there were."""
        kernels = [name for file in self._files(_SUFFIX) for name in file.names]
        for name in kernels + [name for file in self._files(PARTIAL) for name in file.names]:
            _remove(name)
        return len(kernels)


_open = functools.cache(DiskCache)


def disk_cache() -> DiskCache:
    return _open(cache_directory(), cache_limit())
