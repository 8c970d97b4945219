"""Errors and warnings. None derives from TypeError, which PyTorch's operators would swallow."""


class EagerIREEError(RuntimeError):
    """The base of every error that this package raises on its own account."""


class UnsupportedOpError(EagerIREEError):
    """In strict mode, an op could not run on the IREE device.

    The message gives the reason. Outside strict mode the op runs in PyTorch and is counted.
    """


class CompileError(EagerIREEError):
    """torch-mlir or IREE rejected a kernel, crashed or hung.

    `stage` names the step that failed. `reproducer` is a directory with that step's input and a script
    that runs it. `transient` is set when the kernel itself may be fine (a worker was killed).
    """

    def __init__(self, message: str, stage: str = "", reproducer: str | None = None, transient: bool = False) -> None:
        super().__init__(message)
        self.stage = stage
        self.reproducer = reproducer
        self.transient = transient


class DeviceUnavailableError(EagerIREEError):
    """The device's name is unknown, or its driver or hardware is missing. The message says which."""


class LateIndexError(EagerIREEError, IndexError):
    """On a GPU's `iree` device, an earlier op was given an index that is out of range.

    The message names the op. It wrote nothing, and whatever was computed from its results is undefined.
    """


class FallbackWarning(UserWarning):
    """An op ran in PyTorch on the host. Given once per op; `stats().fallbacks` counts every call."""
