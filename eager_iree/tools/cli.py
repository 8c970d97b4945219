"""The command line: `python -m eager_iree`, or `eager-iree`."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from ..compiler import installed
from ..compiler.cache import disk_cache
from ..config import LOWERINGS
from ..errors import EagerIREEError
from ..version import __version__
from .arguments import add_iree_flag, as_given, with_flags_as_values
from .run import Choices, run_on_device

# Commands that parse their own arguments: the module of each one's `main`, and its help.
_DELEGATED = {
    "bench": ("eager_iree.bench.cli", "time ops on IREE beside eager PyTorch"),
    "bundle": ("eager_iree.tools.bundle", "save the kernels that a script needs, to run it without the compilers"),
    "doctor": ("eager_iree.tools.doctor", "check the installation and each device"),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="eager-iree", description="Run unmodified PyTorch code on IREE devices.")
    parser.add_argument("--version", action="store_true", help="show the versions of this package and its compilers")
    commands = parser.add_subparsers(dest="command", metavar="command")
    summary = "run a script on an IREE device, and report its ops, compiles and fallbacks"
    run = commands.add_parser("run", help=summary, description=summary, allow_abbrev=False)
    run.add_argument(
        "--device", help="cpu, vulkan or cuda, with an optional :index (default: EAGER_IREE_DEVICE or cpu)"
    )
    run.add_argument("--lowering", choices=LOWERINGS, help="(default: EAGER_IREE_LOWERING or tuned)")
    add_iree_flag(run)
    run.add_argument("--as-cuda", action="store_true", help="let the device stand in for CUDA, and leave the CPU alone")
    run.add_argument("--fuse", action="store_true", help="defer ops and fuse them")
    run.add_argument("--strict", action="store_true", help="raise instead of running an op in PyTorch")
    run.add_argument("--lockstep", action="store_true", help="check each op against PyTorch")
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    # One argument, since argparse would drop a "--" that came straight after a separate one for the script.
    run.add_argument("script", nargs=argparse.REMAINDER, metavar="script.py [args...]", help="as for python")
    run.usage = "%(prog)s [options] (script.py | -m module) [args...]"
    for name, (_, summary) in _DELEGATED.items():
        commands.add_parser(name, help=summary)
    core = commands.add_parser("build", help="build the native core now, beside the package")
    core.add_argument("--werror", action="store_true", help="fail if the C++ compiler warns")
    cache = commands.add_parser("cache", help="show or empty the kernel cache on disk")
    cache.add_argument("action", choices=["info", "clear"])
    return parser


def _run(argv: list[str]) -> int:
    if argv and argv[0] in _DELEGATED:
        return importlib.import_module(_DELEGATED[argv[0]][0]).main(argv[1:])
    parser = _parser()
    given = parser.parse_args(with_flags_as_values(argv))
    if given.version:
        print("eager_iree", __version__)
        for package in ("torch", "torch-mlir", "iree-base-compiler", "iree-base-runtime"):
            print(package, installed.version(package))
        return 0
    if given.command == "cache":
        cache = disk_cache()
        print(cache.info() if given.action == "info" else f"removed {cache.clear():,} kernels from {cache.directory}")
        return 0
    if given.command == "build":
        from ..native import build

        print(build.install(given.werror))
        return 0
    if given.command is None:
        parser.error("give a command")
    script = as_given(argv, given.script[1:] if given.script[:1] == ["--"] else given.script)
    if not script:
        parser.error("run needs a script")
    if not given.is_module and not os.path.exists(script[0]):
        parser.error(f"there is no file {script[0]!r}")
    words = [word for word in argv[1 : -len(script)] if word not in ("-m", "--")]
    switches = given.fuse, given.strict, given.lockstep
    choices = Choices(given.device, *switches, given.lowering, given.iree_flag, words, given.as_cuda)
    return run_on_device(script[0], script[1:], choices, given.is_module)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _run(list(sys.argv[1:] if argv is None else argv))
    except EagerIREEError as error:
        print(f"eager-iree: error: {error}", file=sys.stderr)
        return 1
