"""One compile worker, seen from the parent."""

import contextlib
import os
import pickle
import re
import shlex
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..config import compile_timeout
from ..errors import CompileError

_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGILL, signal.SIGBUS)
_DIED = "the compiler died of"
# Signs that the machine is to blame, not the input. IREE's linker needs temporary files and a process.
_CIRCUMSTANCES = re.compile(
    r"serialize executable|out of memory|bad_alloc|No space left|^(Memory|OS|Permission|Import|ModuleNotFound)Error",
    re.MULTILINE,
)

# A fork in the middle of `Popen` would inherit its pipes, and `Popen` would wait for that child's exit.
_starting = threading.Lock()
os.register_at_fork(before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release)


class Stage(NamedTuple):
    name: str
    source: str
    command: str


STARTING = Stage("the start of a compile worker", "", "")


class Failure(Exception):
    """A job failed in `stage`. It is `transient` if the input may not be to blame."""

    def __init__(self, stage: Stage, details: str, transient: bool) -> None:
        super().__init__(details)
        self.stage, self.details, self.transient = stage, details, transient

    def record(self) -> list[str]:
        """What the disk cache keeps of it."""
        return [*self.stage, self.details]

    @classmethod
    def restored(cls, record: list[str]) -> "Failure":
        return cls(Stage(*record[:3]), record[3], transient=False)

    @property
    def is_rejection(self) -> bool:
        """Whether the compiler refused its input in good order, rather than crashed or hung."""
        return not self.transient and not self.details.startswith(_DIED) and "Traceback (most" not in self.details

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
                tools = f'PATH="$PATH":{shlex.quote(sysconfig.get_path("scripts"))}'
                script.write_text(f'#!/bin/sh\n{tools}\ncd "$(dirname "$0")" && {self.stage.command}\n')
                message += f"\nThe IR is in {reproducer}/input.mlir. To reproduce: sh {shlex.quote(str(script))}"
                message += f"\nwhich runs: {self.stage.command}"
        return CompileError(message, self.stage.name, reproducer, self.transient)


class Worker:
    """A subprocess that runs `jobs`. It is killed when the thread that started it ends."""

    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._timed_out_after: int | None = None
        self.crashed = False
        with _starting:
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

    def _kill(self) -> None:
        """Its linker too, which is in its process group."""
        if self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)

    @contextlib.contextmanager
    def _deadline(self) -> Iterator[None]:
        def expire() -> None:
            self._timed_out_after = seconds
            self._kill()

        seconds = compile_timeout()
        timer = threading.Timer(seconds, expire)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _receive(self) -> tuple[str, Any]:
        assert self.process.stdout is not None
        with self._deadline():
            return pickle.load(self.process.stdout)

    def _exchange(self, request: object) -> Any:
        assert self.process.stdin is not None
        stage = STARTING
        self._log.seek(0)
        self._log.truncate()
        try:
            with self._deadline():
                self.process.stdin.write(pickle.dumps(request))
                self.process.stdin.flush()
            kind, content = self._receive()
            while kind == "stage":
                stage = Stage(*content)
                kind, content = self._receive()
        except (OSError, EOFError, pickle.UnpicklingError):
            raise self._death(stage) from None
        if kind == "failed":
            details = content or self._output()
            raise Failure(stage, details, transient=bool(_CIRCUMSTANCES.search(details)))
        return content

    def _output(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    def _death(self, stage: Stage) -> Failure:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        self._kill()
        code, output = self.process.wait(), self._output()
        for file in (self.process.stdin, self.process.stdout, self._log):
            with contextlib.suppress(OSError):
                file.close()  # type: ignore[union-attr]
        if self._timed_out_after is not None:
            cause = f"the compiler gave no answer for {self._timed_out_after} s (see EAGER_IREE_COMPILE_TIMEOUT)"
        elif code < 0:
            names = {member.value: member.name for member in signal.Signals}
            cause = f"{_DIED} {names.get(-code, f'signal {-code}')}"
        else:
            cause = f"the compiler exited ({code})"
        self.crashed = -code in _CRASHES
        return Failure(stage, f"{cause}\n{output}", transient=not self.crashed or bool(_CIRCUMSTANCES.search(output)))
