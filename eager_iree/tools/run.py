"""`run`: an unmodified script on an IREE device, and a report of where its time went."""

import atexit
import collections
import contextlib
import functools
import os
import runpy
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..backends.iree import EagerModeIREELinalgOnTensorsBackend
from ..compiler.build import Build
from ..config import options
from ..control import synchronize
from ..counters import counters
from ..errors import EagerIREEError
from ..runtime import observe
from ..tensor.enable import OpCall, enable, watch
from ..tensor.state import process
from . import children, loading
from .as_cuda import as_cuda
from .lockstep import lockstep
from .source_lines import user_line

_ROWS = 15
_INTERRUPTED = 130


def run_script(path: str, args: Sequence[str], is_module: bool = False) -> int:
    """Runs a script as `python path args...` or `python -m path args...` would, and gives its exit status."""
    argv, search_path = sys.argv, list(sys.path)
    sys.argv = [path, *args]
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(path)))
    try:
        if is_module:
            runpy.run_module(path, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(path, run_name="__main__")
        return 0
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return int(stop.code or 0)
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:  # Shown as the interpreter shows it, from the script's own frame on.
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    finally:
        sys.argv, sys.path[:] = argv, search_path


class Profile:
    """A watcher. An op's time is that of its own kernels, whenever they ran, and its time on the host."""

    def __init__(self, title: str) -> None:
        self._title, self._before = title, counters.snapshot()
        self._calls: collections.Counter[str] = collections.Counter()
        self._host: dict[str, float] = collections.defaultdict(float)
        self._kernels: dict[str, float] = collections.defaultdict(float)
        self._in_kernels = 0.0
        self._fallbacks: dict[tuple[str, str], collections.Counter[str]] = collections.defaultdict(collections.Counter)
        self._start, self._waited = time.perf_counter(), Build.waited_seconds

    def add_kernel(self, name: str, seconds: float) -> None:
        self._kernels[name] += seconds
        self._in_kernels += seconds

    @property
    def reached_iree(self) -> bool:
        return bool(self._kernels) or counters.launches > self._before.launches

    def _host_clock(self) -> float:
        return time.perf_counter() - self._in_kernels - Build.waited_seconds

    def __call__(self, call: OpCall, run: Callable[[], Any]) -> Any:
        name, before, start = str(call.op), dict(counters.fallbacks), self._host_clock()
        try:
            return run()
        finally:
            self._host[name] += self._host_clock() - start
            self._calls[name] += 1
            for op, count in counters.fallbacks.items():
                if count > before.get(op, 0):
                    self._fallbacks[op, counters.fallback_reasons[op]][user_line()] += count - before.get(op, 0)

    def _times(self) -> list[str]:
        names = sorted({*self._host, *self._kernels}, key=lambda name: -self._host[name] - self._kernels[name])
        groups = [(name, [name]) for name in names[:_ROWS]]
        groups += [(f"{len(names) - _ROWS} others", names[_ROWS:])] if len(names) > _ROWS else []
        width = max([len("time by op") - 2, *(len(label) for label, _ in groups)])
        lines = [f"{'time by op':<{width + 2}} {'calls':>9} {'kernels, ms':>12} {'host, ms':>10}"]
        for label, group in groups:
            calls, kernels, host = (sum(t[name] for name in group) for t in (self._calls, self._kernels, self._host))
            lines.append(f"  {label:<{width}} {calls:>9,} {kernels * 1e3:>12,.1f} {host * 1e3:>10,.1f}")
        return lines

    def __str__(self) -> str:
        # Other threads' ops, and a failed compile that `synchronize` meets, pass no watcher.
        places = {key: lines.copy() for key, lines in self._fallbacks.items()}
        for op, count in counters.fallbacks.items():
            unseen = count - sum(found.total() for (name, _), found in places.items() if name == op)
            if unseen > 0:
                places.setdefault((op, counters.fallback_reasons[op]), collections.Counter())["an unknown line"] = (
                    unseen
                )
        lines = [
            f"{self._title}: {self._calls.total():,} ops and {counters.launches:,} launches "
            f"in {time.perf_counter() - self._start:.1f} s",
            *self._times(),
            f"compiles: {counters.compiles:,} kernels built, {counters.disk_hits:,} from the disk cache, "
            f"{Build.waited_seconds - self._waited:.1f} s of waiting",
            f"moved: {counters.bytes_to_device:,} bytes to the device, {counters.bytes_to_host:,} to the host",
            f"fallbacks: {sum(found.total() for found in places.values()):,}",
        ]
        for (op, reason), found in places.items():
            lines += [f"  {op}: {reason}", *(f"    {count:,} from {line}" for line, count in found.most_common())]
        return "\n".join(lines)


@contextlib.contextmanager
def _everywhere(lowering: str | None, **switches: bool) -> Iterator[None]:
    """Sets options in this thread, and in the threads and processes that the script starts."""
    chosen = {name: True for name, on in switches.items() if on}
    variables = {f"EAGER_IREE_{name.upper()}": "1" for name in chosen}
    with contextlib.ExitStack() as stack:
        for variable, value in (variables | ({"EAGER_IREE_LOWERING": lowering} if lowering else {})).items():
            if variable in os.environ:
                stack.callback(os.environ.__setitem__, variable, os.environ[variable])
            else:
                stack.callback(os.environ.pop, variable, None)
            os.environ[variable] = value
        stack.enter_context(options(**chosen))
        yield


class Choices(NamedTuple):
    """The options of `run`. `words` are the same as they were typed."""

    device: str | None = None
    fuse: bool = False
    strict: bool = False
    lockstep: bool = False
    lowering: str | None = None
    iree_flags: Sequence[str] = ()
    words: Sequence[str] = ()
    as_cuda: bool = False


def _remarks(profile: Profile, started: children.Children) -> Iterator[str]:
    if started.on_device:
        yield f"workers: {started.on_device:,} on the device, each with a report of its own"
    if started.forked:
        yield f"forked processes: {started.forked:,}, whose new tensors are PyTorch's; spawned ones run on the device"
    if not profile.reached_iree:
        yield "Nothing ran on IREE in this process."


@contextlib.contextmanager
def _session(choices: Choices, title: str = "eager_iree") -> Iterator[None]:
    """Inside, this process runs as `choices` say. The report goes to stderr at the end."""
    profile, owner = Profile(title), os.getpid()
    started = children.Children(functools.partial(_join, choices), choices.words)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_everywhere(choices.lowering, fuse=choices.fuse, strict=choices.strict))
        device, flags = choices.device, choices.iree_flags
        place = as_cuda if choices.as_cuda else enable
        stack.enter_context(place(EagerModeIREELinalgOnTensorsBackend(device, iree_flags=flags) if flags else device))
        stack.enter_context(watch(profile))
        report = stack.enter_context(lockstep()) if choices.lockstep else None
        stack.enter_context(children.following(started))
        loading.install()
        stack.callback(setattr, process, "runs_script", process.runs_script)
        process.runs_script = True
        observe.timers.append(profile.add_kernel)
        stack.callback(observe.timers.remove, profile.add_kernel)
        yield
    if os.getpid() == owner:
        sys.stdout.flush()
        # In one write, since workers end at the same time.
        sys.stderr.write(
            "\n".join(["", str(profile), *_remarks(profile, started), *([str(report)] if report else []), ""])
        )


def _finish() -> int:
    try:
        synchronize()
        return 0
    except (EagerIREEError, IndexError) as error:  # From a deferred op whose result the script never read.
        traceback.print_exception(error, limit=0)
        return 1


def _join(choices: Choices) -> None:
    """Runs the rest of a spawned worker's life on the device."""
    stack = contextlib.ExitStack()
    stack.enter_context(_session(choices, f"eager_iree, worker {os.getpid()}"))
    stack.callback(_finish)
    atexit.register(stack.close)


def run_on_device(target: str, args: Sequence[str], choices: Choices, is_module: bool = False) -> int:
    """Gives the script's exit status, after printing the report on stderr."""
    with _session(choices):
        status = run_script(target, args, is_module)
        failed = status != _INTERRUPTED and _finish()
    return status or int(failed)
