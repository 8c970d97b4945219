"""What the CPU's two drivers share: memory that the host can address, and a command buffer that runs at once."""

import functools
import math
import os
import threading
from pathlib import Path

import iree.runtime as rt
import numpy as np
import torch

from ...core.spec import SCRATCH_BYTES
from ...core.target import cpu_target
from ..array import BlockArray
from ..hal import NO_RESULTS, Driver, HalDevice, call_arguments, keep_forever
from ..memory import Block, aligned_bytes

_MEMORY = int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE)
_USAGE = int(rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING | rt.BufferUsage.MAPPING_PERSISTENT)
_CGROUPS = Path("/sys/fs/cgroup")


def cpu_quota(root: Path, membership: str) -> float:
    """How many cores' time the process may use. `membership` is the text of its `/proc/self/cgroup`."""
    cores = math.inf
    for line in membership.splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = root / controllers / group.lstrip("/")
        for directory in (own, *own.parents[: len(Path(group).parts) - 1]):
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            try:
                quota, period = " ".join((directory / name).read_text() for name in names).split()
            except (OSError, ValueError):
                continue
            cores = min(cores, int(quota) / int(period)) if quota.isdecimal() else cores
    return cores


@functools.cache
def _most_threads() -> float:
    try:
        cores = cpu_quota(_CGROUPS, Path("/proc/self/cgroup").read_text())
    except OSError:
        return math.inf
    return math.ceil(cores) if math.isfinite(cores) else cores


def thread_count() -> int:
    """As many as PyTorch uses; but under a CPU quota, more would only spend it on waiting for each other."""
    return int(min(torch.get_num_threads(), _most_threads()))


@functools.cache
def _thread_pool(threads: int, process: int, purpose: object) -> HalDevice:
    rt.flags.parse_flags(f"--task_topology_group_count={threads}", f"--task_worker_local_memory={SCRATCH_BYTES}")
    return keep_forever(HalDevice.on_host("local-task"))


def thread_pool(threads: int, purpose: object) -> HalDevice:
    """IREE's workers. A forked child gets its own, since it inherits no threads."""
    return _thread_pool(threads, os.getpid(), purpose)


class CpuDriver(Driver):
    name = "cpu"

    def __init__(self, cpu: str) -> None:
        super().__init__()
        self.target = cpu_target(cpu)
        self.hal_device = HalDevice.on_host("local-sync")
        self._thread = threading.local()

    def hal_buffer(self, data: np.ndarray) -> rt.HalBuffer:
        return self.hal.allocator.import_host_allocation(data, _MEMORY, _USAGE)

    def block_over(self, data: np.ndarray) -> Block:
        return Block(self.hal_buffer(data), data)

    def create_block(self, nbytes: int) -> Block:
        return self.block_over(aligned_bytes(nbytes))

    def borrow(self, data: np.ndarray, dtype: torch.dtype) -> BlockArray:
        return BlockArray(self, self.block_over(data), (len(data) // dtype.itemsize,), dtype)

    def _bytes(self, array: BlockArray, count: int) -> np.ndarray:
        self.synchronize()
        return array.block.host[array.start : array.start + count]

    def upload(self, target: BlockArray, data: np.ndarray) -> None:
        self._bytes(target, len(data))[:] = data

    def download(self, source: BlockArray, data: np.ndarray) -> None:
        data[:] = self._bytes(source, len(data))

    def copy(self, target: BlockArray, source: BlockArray) -> None:
        self._bytes(target, source.nbytes)[:] = self._bytes(source, source.nbytes)

    def run_inline(self, module: bytes, symbol: str, blocks: list[Block]) -> None:
        """Dispatches one workgroup on this thread. Submitting a command buffer would double the cost."""
        if not hasattr(self._thread, "commands"):
            context, function = self.hal_device.function(module, "open_inline")
            results = rt.VmVariantList(1)
            context.invoke(function, rt.VmVariantList(0), results)
            self._thread.commands = results.get_as_ref(0)
        context, function = self.hal_device.function(module, f"record_{symbol}")
        context.invoke(function, call_arguments(self._thread.commands, blocks, 1), NO_RESULTS)
