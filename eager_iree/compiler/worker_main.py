"""The program of a compile worker. It runs as a script, so that it imports neither torch nor the
user's `__main__`."""

import ctypes
import importlib
import os
import pickle
import shlex
import signal
import sys
import traceback
import types
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def _die_with(parent: int) -> None:
    # A thread cannot watch for this: torch-mlir holds the GIL when it hangs.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit()


def _plain_name(path: str) -> str:
    """Another name for a path that a shell would split or expand."""
    if shlex.quote(path) == path or sys.platform != "linux" or not os.path.exists(path):
        return path
    return f"/proc/{os.getpid()}/fd/{os.open(path, os.O_PATH)}"


def _shield_linker() -> None:
    """IREE starts its linker through a shell, without quoting the linker's path or its temporary files."""
    if "TMPDIR" in os.environ:
        os.environ["TMPDIR"] = _plain_name(os.environ["TMPDIR"])
    linker = importlib.import_module("eager_iree.compat.iree_compiler").bundled_tool("iree-lld")
    if linker is not None:
        os.environ.setdefault("IREE_LLVM_EMBEDDED_LINKER_PATH", _plain_name(str(linker)))


def main() -> None:
    _die_with(int(sys.argv[1]))
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    sys.path[:] = pickle.load(requests)
    package = sys.modules["eager_iree"] = types.ModuleType("eager_iree")
    package.__path__ = [str(Path(__file__).parents[1])]
    _shield_linker()
    toolchain = importlib.import_module("eager_iree.compiler.toolchain")

    def send(*message: object) -> None:
        pickle.dump(message, replies)
        replies.flush()

    send("done", None)
    while requests.peek(1):
        name, arguments = pickle.load(requests)
        try:
            module, function = name.split(".")
            job = getattr(importlib.import_module(f"eager_iree.compiler.{module}"), function)
            send("done", job(lambda *stage: send("stage", stage), *arguments))
        except toolchain.StageFailure as failure:
            send("failed", str(failure))
        except Exception as error:  # Reported to the parent, which raises it with the IR at hand.
            send("failed", "".join(traceback.format_exception_only(error)) + traceback.format_exc())
    os._exit(0)


if __name__ == "__main__":
    main()
