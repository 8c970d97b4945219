"""Gives a shared library a second name, in this process only."""

import ctypes
import os
import struct
from pathlib import Path

_HEADER, _SEGMENT, _ENTRY = struct.Struct("<16sHHIQQQIHHHHHH"), struct.Struct("<IIQQQQQQ"), struct.Struct("<qQ")
_SHARED_OBJECT, _READ_WRITE, _SYMBOL_BYTES = 3, 6, 24
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_DT_NEEDED, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT, _DT_SONAME = 1, 5, 6, 10, 11, 14


def _empty_library(name: str, dependency: str) -> bytes:
    """A 64-bit ELF library for this machine, with no code and no symbols."""
    with Path("/proc/self/exe").open("rb") as program:
        identity, _, machine, version, _, _, _, flags, *_ = _HEADER.unpack(program.read(_HEADER.size))
    strings = f"\0{name}\0{dependency}\0".encode()
    symbols_at = _HEADER.size + 3 * _SEGMENT.size
    strings_at = symbols_at + _SYMBOL_BYTES
    entries = {_DT_SONAME: 1, _DT_NEEDED: len(name) + 2, _DT_STRTAB: strings_at, _DT_STRSZ: len(strings)}
    entries |= {_DT_SYMTAB: symbols_at, _DT_SYMENT: _SYMBOL_BYTES, 0: 0}
    dynamic = b"".join(_ENTRY.pack(*entry) for entry in entries.items())
    strings += bytes(-len(strings) % 8)
    dynamic_at = strings_at + len(strings)

    def segment(kind: int, start: int, size: int, alignment: int) -> bytes:
        return _SEGMENT.pack(kind, _READ_WRITE, start, start, start, size, size, alignment)

    layout = (_HEADER.size, 0, flags, _HEADER.size, _SEGMENT.size, 3, 0, 0, 0)
    return b"".join(
        [
            _HEADER.pack(identity, _SHARED_OBJECT, machine, version, 0, *layout),
            segment(_PT_LOAD, 0, dynamic_at + len(dynamic), os.sysconf("SC_PAGE_SIZE")),
            segment(_PT_DYNAMIC, dynamic_at, len(dynamic), 8),
            segment(_PT_GNU_STACK, 0, 0, 8),
            bytes(_SYMBOL_BYTES),
            strings,
            dynamic,
        ]
    )


def alias(name: str, library: str) -> None:
    """Makes `dlopen(name)` find the symbols of `library`. Raises `OSError` if that is missing too.

    Linux's loader first looks among the libraries that it has loaded, and a look-up reaches their dependencies.
    """
    # It stays open: the loader would take a later file at the same path for this one.
    descriptor = os.memfd_create(name)
    os.write(descriptor, _empty_library(name, library))
    ctypes.CDLL(f"/proc/self/fd/{descriptor}")
