"""Under `run`, puts the workers that a script spawns, or that `torchrun` starts, on the device too."""

import contextlib
import dataclasses
import functools
import multiprocessing
import multiprocessing.process
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..compat import hooks


@dataclasses.dataclass
class Children:
    """A spawned worker calls `join` before it imports the script. `options` are those of `run`, as they were typed."""

    join: Callable[[], None]
    options: Sequence[str]
    on_device: int = 0
    forked: int = 0

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return self.join, ()


class _Thread(threading.local):
    starts_worker = False


_thread = _Thread()
_runs: list[Children] = []


def _noting_workers(start: Callable[..., Any]) -> Callable[..., Any]:
    def run(process: multiprocessing.process.BaseProcess) -> Any:
        # A `DataLoader`'s workers belong on the host, as they do with a GPU.
        _thread.starts_worker = is_worker = bool(_runs) and not hooks.loads_data(process)
        try:
            return start(process)
        finally:
            if is_worker and _thread.starts_worker:
                _runs[-1].forked += 1
            _thread.starts_worker = False

    return run


def _joining(prepare: Callable[..., Any]) -> Callable[..., Any]:
    def run(name: str) -> dict[str, Any]:
        if not _thread.starts_worker:
            return prepare(name)
        _thread.starts_worker = False
        _runs[-1].on_device += 1
        return prepare(name) | {"eager_iree": _runs[-1]}

    return run


def _through_run(launch: Callable[..., Any]) -> Callable[..., Any]:
    def run(handler: object, args: tuple[str, ...], env: dict[str, str]) -> Any:
        if _runs and args[:2] == (sys.executable, "-u") and args[2:4] != ("-m", "eager_iree"):
            _runs[-1].on_device += 1
            args = (*args[:2], "-m", "eager_iree", "run", *_runs[-1].options, *args[2:])
        return launch(handler, args, env)

    return run


@functools.cache
def _install() -> None:
    hooks.START_PROCESS.wrap(_noting_workers)
    hooks.PREPARE_SPAWN.wrap(_joining)
    hooks.LAUNCH_RANK.wrap(_through_run)


@contextlib.contextmanager
def following(children: Children) -> Iterator[None]:
    _install()
    _runs.append(children)
    try:
        yield
    finally:
        _runs.pop()
