"""The C++ core, which repeats what Python has decided. Without it, Python does all the work itself."""

import warnings
from collections.abc import Callable

from .. import config, interrupts, locks
from .interface import Core

# It is None until `load` has been called, and stays so on the portable path.
core: Core | None = None
# Each is called with the core, before anything uses it.
on_load: list[Callable[[Core], None]] = []
# Why the core is not in use, once `load` has found that it is not.
absence = ""


@interrupts.held
def load() -> Core | None:
    """The core, which is built first if need be. A process keeps to its first answer."""
    global core, absence
    with locks.core:
        if core is not None or absence:
            return core
        if not config.uses_native_core():
            absence = "EAGER_IREE_NATIVE is off"
            return None
        from . import build

        try:
            module = build.load()
        except build.Unavailable as error:
            absence = str(error)
            message = f"eager_iree runs without its native core, so small ops are slow: {error}"
            warnings.warn(message, stacklevel=1)
            return None
        if core is None:  # A signal handler may have loaded it during the build.
            for connect in on_load:
                connect(module)
            core = module
        return core
