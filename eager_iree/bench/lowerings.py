"""What `--lowering` names: one of the IREE backend's two lowerings, or a backend class of the user's."""

import functools
import importlib
import inspect
import os
import re
import runpy
import sys
from collections.abc import Callable, Sequence

from .. import config
from ..backends.base import TorchMLIREagerBackend
from ..backends.iree import EagerModeIREELinalgOnTensorsBackend
from ..errors import EagerIREEError

# Each call gives a new backend, which has no kernel in memory.
Maker = Callable[[], TorchMLIREagerBackend]

_CLASS = re.compile(r"(.+):([A-Za-z_]\w*)")


def is_name(text: str) -> bool:
    return text in config.LOWERINGS or (_CLASS.fullmatch(text) is not None and not os.path.exists(text))


def _backend_class(place: str, name: str) -> type[TorchMLIREagerBackend]:
    sys.path.insert(0, os.path.dirname(os.path.abspath(place)) if place.endswith(".py") else os.getcwd())
    try:
        found = (runpy.run_path(place) if place.endswith(".py") else vars(importlib.import_module(place))).get(name)
    except (ImportError, OSError, SyntaxError, TypeError) as error:
        raise EagerIREEError(f"cannot load {place}: {error}") from None
    finally:
        del sys.path[0]
    if not (isinstance(found, type) and issubclass(found, TorchMLIREagerBackend)) or inspect.isabstract(found):
        raise EagerIREEError(f"{place} has no complete subclass of TorchMLIREagerBackend that is named {name}")
    return found


def _maker(text: str, device: str, flags: Sequence[str]) -> Maker:
    if text in config.LOWERINGS:
        return functools.partial(EagerModeIREELinalgOnTensorsBackend, device, text, flags)
    if (match := _CLASS.fullmatch(text)) is None:
        raise EagerIREEError(f"{text!r} is not a lowering: use tuned, upstream, module:Class or file.py:Class")
    cls = _backend_class(*match.groups())
    signature, named = inspect.signature(cls), {"iree_flags": flags} if flags else {}
    for args in (device,), ():
        try:
            signature.bind(*args, **named)
        except TypeError:
            continue
        return functools.partial(cls, *args, **named)
    raise EagerIREEError(f"{text} must take a device's name or nothing{', and iree_flags' * bool(flags)}")


def makers(names: Sequence[str], device: str, flags: Sequence[str]) -> dict[str, Maker]:
    """By label. Each is tried once, so that a bad flag is reported before anything is measured."""
    short = [name.rpartition(":")[2] for name in dict.fromkeys(names)]
    labels = short if len(set(short)) == len(short) else list(dict.fromkeys(names))
    found = {label: _maker(name, device, flags) for label, name in zip(labels, dict.fromkeys(names))}
    for make in found.values():
        make()
    return found
