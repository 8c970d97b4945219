"""Finds the line of the user's program that an op came from."""

import functools
import inspect
import os
import site
import sysconfig
from pathlib import Path

import torch

_OWN, _LIBRARY, _FRAMEWORK = range(3)


def _folders(*paths: str | Path) -> tuple[str, ...]:
    return tuple(os.path.join(os.path.realpath(path), "") for path in paths)


@functools.cache
def _distance(filename: str) -> int:
    path = os.path.realpath(filename)
    if filename.startswith("<frozen") or path.startswith(_folders(Path(__file__).parents[1], *torch.__path__)):
        return _FRAMEWORK
    if path.startswith(_folders(*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("scripts"))):
        return _LIBRARY
    return _FRAMEWORK if path.startswith(_folders(sysconfig.get_path("stdlib"))) else _OWN


def user_line() -> str:
    """``file:line`` of the innermost frame in the user's own files, or else in a library other than PyTorch."""
    frame, found = inspect.currentframe(), ""
    while frame is not None:
        distance = _distance(frame.f_code.co_filename)
        if distance == _OWN or (distance == _LIBRARY and not found):
            found = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            if distance == _OWN:
                break
        frame = frame.f_back
    return found or "unknown"
