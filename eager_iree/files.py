"""Files of machine code, which other processes read and other users must not be able to change."""

import contextlib
import os
import stat
import tempfile
from pathlib import Path

PARTIAL = ".partial"


def distrust(status: os.stat_result) -> str | None:
    """Why a file or directory may hold another user's code, if it may."""
    if status.st_uid != os.geteuid():
        return "another user owns it"
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return "other users can write to it (run chmod 700 on it)"
    return None


def replace_atomically(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Readers see the old file or the whole new one."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=PARTIAL)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            os.fchmod(descriptor, mode)
        os.replace(temporary, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)
