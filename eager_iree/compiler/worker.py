"""One compile worker, seen from the parent."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import CompileError

# The longest that one step may take, in seconds.
TIMEOUT = 300.0

_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGILL, signal.SIGBUS)


class Stage(NamedTuple):
    name: str
    source: str
    command: str


class Failure(Exception):
    """A job failed in `stage`. It is `transient` if the input may not be to blame."""

    def __init__(self, stage: Stage, details: str, transient: bool) -> None:
        super().__init__(details)
        self.stage, self.details, self.transient = stage, details, transient

    def as_error(self, label: str) -> CompileError:
        """The user's error, after writing the step's input and command to a directory."""
        summary = "\n".join(line[:300] for line in self.details.strip().splitlines()[:8])
        message = f"{label} failed in {self.stage.name}: {summary}"
        reproducer = None
        with contextlib.suppress(OSError):
            if self.stage.source:
                reproducer = tempfile.mkdtemp(prefix="eager_iree-")
                Path(reproducer, "input.mlir").write_text(self.stage.source)
                script = Path(reproducer, "reproduce.sh")
                script.write_text(f'#!/bin/sh\ncd "$(dirname "$0")" && {self.stage.command}\n')
                message += f"\nThe IR is in {reproducer}/input.mlir. To reproduce: sh {script}"
                message += f"\nwhich runs: {self.stage.command}"
        return CompileError(message, self.stage.name, reproducer, self.transient)


class Worker:
    """A subprocess that runs `jobs`. It is killed when the thread that started it ends."""

    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._timed_out = False
        self.process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("worker_main.py")), str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the user's program.
        )
        self._exchange(sys.path)

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def call(self, job: str, *arguments: object) -> Any:
        return self._exchange((job, arguments))

    def _expire(self) -> None:
        self._timed_out = True
        self.process.kill()

    def _receive(self) -> tuple[str, Any]:
        assert self.process.stdout is not None
        timer = threading.Timer(TIMEOUT, self._expire)
        timer.daemon = True
        timer.start()
        try:
            return pickle.load(self.process.stdout)
        finally:
            timer.cancel()

    def _exchange(self, request: object) -> Any:
        assert self.process.stdin is not None
        stage = Stage("the start of a compile worker", "", "")
        self._log.seek(0)
        self._log.truncate()
        try:
            pickle.dump(request, self.process.stdin)
            self.process.stdin.flush()
            kind, content = self._receive()
            while kind == "stage":
                stage = Stage(*content)
                kind, content = self._receive()
        except (OSError, EOFError, pickle.UnpicklingError):
            raise self._death(stage) from None
        if kind == "failed":
            details = content or self._output()
            # IREE's linker needs temporary files and a process, which a busy machine may refuse.
            raise Failure(stage, details, transient="serialize executable" in details)
        return content

    def _output(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    def _death(self, stage: Stage) -> Failure:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        self.process.kill()
        code = self.process.wait()
        if self._timed_out:
            cause = f"the compiler gave no answer for {TIMEOUT:g} s"
        else:
            cause = (
                f"the compiler died of {signal.Signals(-code).name}" if code < 0 else f"the compiler exited ({code})"
            )
        return Failure(stage, f"{cause}\n{self._output()}", transient=-code not in _CRASHES)
