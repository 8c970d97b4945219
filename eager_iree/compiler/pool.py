"""The queue of compiles, and the threads that feed it to workers in batches."""

import os
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

from .. import interrupts
from ..core.source import AtenSource
from ..core.spec import Spec
from ..core.target import Target
from .worker import STARTING, Failure, Worker

_WHOLE = "overwriting.build_graph"
_MAX_WORKERS = 4
_MAX_BATCH = 16
# Fewer kernels than this are not worth a second link.
_MIN_SPLIT = 5
# How long a request waits for company, unless someone is waiting for it.
_LINGER_SECONDS = 0.03


class KernelRequest(NamedTuple):
    """`deliver` gets the batch's symbols and its module, or a failure, on a pool thread."""

    target: Target
    symbol: str
    source: Spec | AtenSource
    label: str
    deliver: Callable[[list[str], bytes | Failure], None]

    @property
    def job(self) -> str:
        if isinstance(self.source, Spec):
            return "jobs.build_kernels"
        return "stock_jobs.build_modules" if self.source.pipeline == "op" else _WHOLE

    @property
    def company(self) -> tuple[Target, str] | int:
        """Requests may share a module if this is equal. A whole graph is large enough by itself."""
        return id(self) if self.job == _WHOLE else (self.target, self.job)


def _kind(kernel: KernelRequest) -> str:
    return kernel.source.kind if isinstance(kernel.source, Spec) else kernel.label


class _Job(NamedTuple):
    name: str
    arguments: tuple
    future: Future


class Pool:
    def __init__(self, most_workers: int = _MAX_WORKERS) -> None:
        self._most_workers = most_workers
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._kernels: list[KernelRequest] = []
        self._jobs: list[_Job] = []
        self._threads = 0
        self._idle = 0
        self._urgent = False
        self.workers: list[Worker] = []
        self.outstanding = 0

    def request(self, kernel: KernelRequest) -> None:
        with self._changed:
            self._kernels.append(kernel)
            self.outstanding += 1
            self._wake()

    def hurry(self) -> None:
        """Says that the program can go no further without what it has requested."""
        with self._changed:
            self._urgent = bool(self._kernels)
            self._changed.notify_all()

    def run(self, job: str, *arguments: object) -> Any:
        """Runs ``module.function`` of this package in a worker, and waits. Raises `Failure`."""
        future: Future = Future()
        with self._changed:
            self._jobs.append(_Job(job, arguments, future))
            self._wake()
        while not wait([future], 0.1).done:
            interrupts.deliver()
        return future.result()

    def _wake(self) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        backlog = len(self._kernels) >= _MIN_SPLIT * self._threads or (self._jobs and not self._idle)
        if backlog and self._threads < min(cores, self._most_workers):
            self._threads += 1
            self._idle += 1
            threading.Thread(target=self._serve, name="eager_iree compiler", daemon=True).start()
        self._changed.notify_all()

    def _await_work(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._kernels or self._jobs)
            self._changed.wait_for(lambda: self._urgent or self._jobs, _LINGER_SECONDS)

    def _take(self) -> _Job | list[KernelRequest]:
        with self._changed:
            self._idle -= 1
            if self._jobs:
                return self._jobs.pop(0)
            same = [kernel for kernel in self._kernels if kernel.company == self._kernels[0].company]
            shares = max(1, min(self._idle + 1, len(same) // _MIN_SPLIT + 1))
            # Products take the longest, so each share gets its part of them.
            batch = sorted(same[: _MAX_BATCH * shares], key=_kind)[::shares]
            self._kernels = [kernel for kernel in self._kernels if kernel not in batch]
            self._urgent = self._urgent and bool(self._kernels)
            return batch

    def _serve(self) -> None:
        worker: Worker | None = None

        def attempt(job: str, *arguments: object) -> Any:
            nonlocal worker
            try:
                if worker is None or not worker.alive:
                    worker = Worker()
                    self.workers = [other for other in self.workers if other.alive] + [worker]
                return worker.call(job, *arguments)
            except Failure as failure:
                return failure
            except Exception as error:  # Whoever waits raises it; if this thread died, they would wait for ever.
                return Failure(STARTING, "".join(traceback.format_exception_only(error)), transient=True)

        def call(job: str, *arguments: object) -> Any:
            """A crash is blamed on its input, and remembered, only if it happens twice."""
            result = attempt(job, *arguments)
            return attempt(job, *arguments) if worker is not None and worker.crashed else result

        while True:
            self._await_work()
            if worker is None:
                call("jobs.ready")  # Requests that arrive while the worker starts join its first batch.
            work = self._take()
            if isinstance(work, _Job):
                result = call(work.name, *work.arguments)
                (work.future.set_exception if isinstance(result, Failure) else work.future.set_result)(result)
            elif work:
                self._build(work, call)
            with self._changed:
                self._idle += 1

    def _build(self, batch: list[KernelRequest], call: Callable[..., Any]) -> None:
        result = call(batch[0].job, batch[0].target, [kernel[1:4] for kernel in batch])
        if isinstance(result, Failure) and len(batch) > 1:
            # Halving finds a bad kernel in few compiles, but one that hangs would take its time limit in each.
            size = 1 if result.transient else -(-len(batch) // 2)
            for start in range(0, len(batch), size):
                self._build(batch[start : start + size], call)
            return
        with self._changed:
            self.outstanding -= len(batch)
        for kernel in batch:
            kernel.deliver([kernel.symbol for kernel in batch], result)


pool = Pool()
