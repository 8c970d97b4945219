"""Shares a launch between the caller's thread and IREE's workers.

Handing a launch to a pool and sleeping costs two wake-ups. Here the caller starts the workers, runs the
kernel too, and returns when its tiles are done, without waiting for the workers to go back to sleep.
"""

import collections
import threading
from collections.abc import Sequence

import iree.runtime as rt

from ..compiler.codegen.constants import STACK_BYTES
from .array import Array
from .device import Queue
from .memory import Block

# How long a worker stays awake for the next launch, in microseconds.
_SPIN = 200
# Launches that the workers may still have to look at; this bounds what they keep alive.
_MAX_UNRETIRED = 64


class Helpers:
    """The `threads - 1` workers that help the caller's thread."""

    def __init__(self, threads: int) -> None:
        rt.flags.parse_flags(
            f"--task_topology_group_count={threads - 1}",
            f"--task_worker_stack_size={2 * STACK_BYTES}",
            f"--task_worker_spin_us={_SPIN}",
        )
        self.threads = threads
        self.queue = Queue(rt._binding.create_hal_driver("local-task"), rt.HalDriver.create_default_device)
        self._semaphore = self.queue.hal.create_semaphore(0)
        self._submitted = 0
        self._unretired: collections.deque[Block] = collections.deque()
        self._no_results = rt.VmVariantList(0)
        self._lock = threading.Lock()

    def start(self, context: rt.VmContext, record: rt.VmFunction, arrays: Sequence[Array], words: Block) -> None:
        commands = rt.HalCommandBuffer(self.queue.hal)
        arguments = rt.VmVariantList(len(arrays) + 3)
        push = arguments.push_ref
        push(commands)
        for array in arrays:
            push(array.block.ref)
        push(words.ref)
        arguments.push_int(self.threads)
        context.invoke(record, arguments, self._no_results)
        commands.end()
        with self._lock:
            # A late worker finds no tile left and touches no storage, but it does read the counters.
            self._unretired.append(words)
            semaphore, before = self._semaphore, self._submitted
            self._submitted += 1
            self.queue.hal.queue_execute(commands, [(semaphore, before)], [(semaphore, before + 1)])
            if len(self._unretired) > _MAX_UNRETIRED:
                semaphore.wait(self._submitted - _MAX_UNRETIRED // 2)
                while len(self._unretired) > _MAX_UNRETIRED // 2:
                    self._unretired.popleft()
