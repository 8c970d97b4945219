"""Runs a script, and saves the kernels that it needs in a file for EAGER_IREE_BUNDLES."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from .. import config
from ..backends import recording, self_test
from ..backends.iree import STOCK_OWNER
from ..backends.recording import Note, Recording
from ..compiler import bundle, installed
from ..compiler.build import Build
from ..compiler.bundle import Bundle, BundledKernel, Section
from ..compiler.bundled import name_for, spec_digest, target_record
from ..compiler.key import generator_digest
from ..compiler.pool import pool
from ..compiler.worker import Failure
from ..core.spec import Spec
from ..core.target import Target, cpu_target, override
from ..errors import CompileError, EagerIREEError
from ..kernels import table
from ..version import __version__
from .arguments import add_iree_flag, as_given, with_flags_as_values
from .whole.targets import named_target

_IMPORTS_US = re.compile(rb"^[^#\n]*\b(import|from)\b[^#\n]*\beager_iree\b", re.MULTILINE)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m eager_iree bundle", description=__doc__, allow_abbrev=False)
    parser.usage = "%(prog)s --output FILE [options] (script.py | -m module) [args...]"
    parser.add_argument("--output", "-o", required=True, type=Path, metavar="FILE", help="the bundle to write")
    parser.add_argument(
        "--target",
        action="append",
        default=[],
        help="a device to build for, which this machine need not have, such as cuda:sm_90, vulkan:nvidia or "
        "cpu:x86-64-v3; may be repeated (default: the devices that the script uses here)",
    )
    parser.add_argument(
        "--under",
        choices=("python", "run"),
        help="how the script will be started (default: python if it imports eager_iree, or else run)",
    )
    parser.add_argument("--device", help="as for run")
    parser.add_argument("--fuse", action="store_true", help="as for run; the ops' own kernels are recorded too")
    parser.add_argument("--strict", action="store_true", help="as for run")
    parser.add_argument("--as-cuda", action="store_true", help="as for run")
    add_iree_flag(parser)
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("script", nargs=argparse.REMAINDER, metavar="script.py [args...]", help="as for python")
    return parser


def _say(text: str) -> None:
    print(f"eager_iree: {text}", file=sys.stderr, flush=True)


def _target(name: str) -> Target:
    """It is tried here, so that a wrong name costs no run of the script."""
    try:
        target = cpu_target(override("cpu") or "host") if name == "cpu" else named_target(name)
    except ValueError as error:
        raise EagerIREEError(str(error)) from None
    if not target.is_gpu:
        _processor(target)
    return target


def _processor(target: Target) -> tuple[str, str, list[str]]:
    """A CPU target's architecture, LLVM's name for it, and its features."""
    try:
        attribute = pool.run("jobs.target_attribute", target)
    except Failure as failure:
        raise EagerIREEError(f"IREE cannot compile for {' '.join(target.flags[2:])}: {failure.details}") from None
    fields = dict(re.findall(r'(\w+) = "([^"]*)"', attribute))
    switches = {name[1:]: name[0] == "+" for name in fields.get("cpu_features", "").split(",") if name}
    machine = fields["target_triple"].partition("-")[0]
    return machine, fields.get("cpu", "generic"), sorted(name for name, is_on in switches.items() if is_on)


def _commands(given: argparse.Namespace, script: Sequence[str]) -> list[list[str]]:
    """The ways to start the script. The second is for a script that, started the first way, leaves IREE idle."""
    own = ["-m"] * given.is_module + list(script)
    options = ["--as-cuda"] * given.as_cuda + [f"--iree-flag={flag}" for flag in given.iree_flag]
    plain, run = [sys.executable, *own], [sys.executable, "-m", "eager_iree", "run", *options, *own]
    if given.under == "python" and options:
        raise EagerIREEError("--as-cuda and --iree-flag are options of run, and do not go with --under python")
    if given.under is not None:
        return [plain if given.under == "python" else run]
    is_ours = not (options or given.is_module) and os.path.isfile(script[0])
    return [plain, run] if is_ours and _IMPORTS_US.search(Path(script[0]).read_bytes()) else [run]


def _record(commands: list[list[str]], target: Target | None, variables: dict[str, str]) -> list[Note]:
    """Drops the `commands` that reach no device. Raises `CalledProcessError`."""
    while commands:
        with tempfile.TemporaryDirectory(prefix="eager_iree-") as directory:
            started = Recording.start(Path(directory), target)
            subprocess.run(commands[0], env=os.environ | variables | {recording.VARIABLE: directory}, check=True)
            if notes := list(started.notes()):
                return notes
        del commands[0]
        if commands:
            _say("the script put nothing on a device by itself, so it is recorded under run")
    raise EagerIREEError("the script launched no kernel of the tuned lowering, so there is nothing to bundle")


def _by_target(notes: Iterable[Note]) -> dict[Target, dict[Spec, str]]:
    """Each target's kernels, with those of a GPU's self-test, and without those that are beyond its limits."""
    wanted: dict[Target, dict[Spec, str]] = {}
    for stock, target, spec, op in notes:
        if stock.is_gpu and stock not in wanted:
            wanted[stock] = dict.fromkeys(self_test.specs(stock), "the self-test")
        try:
            table.check(spec, target)
        except CompileError:  # The target would not ask for it.
            continue
        wanted.setdefault(target, {}).setdefault(spec, op)
    return wanted


def _name(target: Target, machine: str, processor: str) -> str:
    """What `--target` would call a device of this machine."""
    if target.is_gpu:
        return name_for(target)
    return f"cpu:{processor}" if machine == "x86_64" else f"cpu:{machine}:{processor}"


def _sections(wanted: dict[Target, dict[Spec, str]], names: dict[Target, str]) -> Iterator[Section]:
    for target, ops in wanted.items():
        machine, processor, features = ("", "", []) if target.is_gpu else _processor(target)
        builds = {spec: Build(spec, target, STOCK_OWNER, op) for spec, op in ops.items()}
        name, kernels = names.get(target) or _name(target, machine, processor), {}
        for spec, build in builds.items():
            try:
                kernels[spec_digest(spec)] = BundledKernel(build.module(), build.symbol, ops[spec])
            except CompileError as error:
                if error.transient:
                    raise
                _say(f"on {name}, {ops[spec]} will run in PyTorch. {error}")
        yield Section(name, target_record(target), machine, features, kernels)


def _check_output(path: Path, script: str) -> None:
    if path.is_dir() or not os.access(path.absolute().parent, os.W_OK | os.X_OK) or not path.absolute().parent.is_dir():
        raise EagerIREEError(f"cannot write {path}: it must be a file in a directory that exists and is writable")
    if path.exists() and (not path.is_file() or (os.path.exists(script) and path.samefile(script))):
        raise EagerIREEError(f"cannot write {path}: it is the script, or not a regular file")


def main(argv: list[str]) -> int:
    """Returns the script's exit status. Unless that is 0, it writes nothing."""
    parser = _parser()
    given = parser.parse_args(with_flags_as_values(argv))
    script = as_given(argv, given.script[1:] if given.script[:1] == ["--"] else given.script)
    if not script:
        parser.error("bundle needs a script")
    if not given.is_module and not os.path.exists(script[0]):
        parser.error(f"there is no file {script[0]!r}")
    installed.need_compilers("recording a bundle")
    if config.default_lowering() != "tuned":
        raise EagerIREEError("bundles hold kernels of the tuned lowering only, and EAGER_IREE_LOWERING is upstream")
    _check_output(given.output, script[0])
    os.environ.pop(config.BUNDLES, None)  # What is recorded must not depend on older bundles.
    targets = {_target(name): name for name in given.target}
    variables = {f"EAGER_IREE_{name.upper()}": "1" for name in ("fuse", "strict") if getattr(given, name)}
    variables |= {"EAGER_IREE_DEVICE": given.device} if given.device else {}
    commands, notes = _commands(given, script), []
    try:
        for target in list(targets) or [None]:  # type: ignore[list-item]
            if target is not None:
                _say(f"running the script for {targets[target]}")
            notes += _record(commands, target, variables)
    except subprocess.CalledProcessError as failed:
        _say(f"the script failed, so {given.output} is not written")
        return failed.returncode if failed.returncode > 0 else 128 - failed.returncode
    names = {target: name for target, name in targets.items() if name not in ("cpu", "cpu:host")}
    sections = list(_sections(_by_target(notes), names))
    try:
        bundle.write(
            given.output, Bundle(__version__, generator_digest(), installed.version("iree-base-compiler"), sections)
        )
    except OSError as error:
        raise EagerIREEError(f"cannot write {given.output}: {error.strerror}") from None
    held = ", ".join(f"{len(section.kernels):,} kernels for {section.name}" for section in sections)
    _say(f"{given.output} ({given.output.stat().st_size / 2**20:.2f} MiB) holds {held}")
    return 0
