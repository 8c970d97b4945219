"""Runs a composite's rule without running its ops, to find the work that it consists of."""

import contextlib
import contextvars
from collections.abc import Iterator

from ..lowering.joining import NotOneProgram, Part
from .fusion import OpenRegion, Region
from .jobs import Job


class Tape:
    """Jobs in order, fused where they can be."""

    def __init__(self) -> None:
        self.works: list[Job | Region] = []
        self._region = OpenRegion()

    def add(self, job: Job) -> None:
        fusable = job.plan.lowered.fusable
        if not (fusable and self._region.add(job)):
            self.close()
            if not (fusable and self._region.add(job)):
                self.works.append(job)

    def close(self) -> None:
        if self._region:
            self._region.close(into=self.works.append)

    def parts(self) -> Iterator[Part]:
        for work in self.works:
            if isinstance(work, Job):
                yield Part(work.plan.lowered.program(), work.storages, work.values)
            else:
                yield Part(work.fused.runner.program, *work.arguments())


tape: contextvars.ContextVar[Tape | None] = contextvars.ContextVar("tape", default=None)


@contextlib.contextmanager
def onto(new: Tape) -> Iterator[None]:
    """Inside, this thread's jobs go to the tape instead of the queue."""
    token = tape.set(new)
    try:
        yield
    finally:
        tape.reset(token)


def refuse() -> None:
    """Comes before anything that moves values between the host and a device, which no program can repeat."""
    if tape.get() is not None:
        raise NotOneProgram
