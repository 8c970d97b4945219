"""The CPU without the native core: each launch is a dispatch of IREE's HAL, and is finished when it returns."""

import functools
from collections.abc import Sequence

import iree.runtime as rt
import numpy as np

from ...core.device import Launcher, flushes_subnormals
from ...core.spec import Spec
from ..array import BlockArray
from ..hal import NO_RESULTS, Grids, call_arguments, packed_words
from ..memory import Block
from .driver import CpuDriver, thread_count, thread_pool

# Waking IREE's workers and waiting for them costs about half of this.
_PARALLEL_MICROSECONDS = 100


class PortableCpuDriver(CpuDriver):
    def launcher(self, module: bytes, symbol: str, spec: Spec, grids: Grids) -> Launcher:
        @functools.cache
        def prepared(threads: int, flushes: bool) -> tuple[Block, int]:
            (grid,) = grids(threads)
            words = np.frombuffer(packed_words(spec, grid.words, self.target), np.int64).copy()
            words[-1] = not flushes
            return self.block_over(words.view(np.uint8)), grid.groups

        is_large = grids(1)[0].microseconds >= _PARALLEL_MICROSECONDS

        def launch(arrays: Sequence[BlockArray]) -> None:
            threads, flushes = thread_count() if is_large else 1, flushes_subnormals()
            words, groups = prepared(threads, flushes)
            blocks = [*[array.block for array in arrays], words]
            if groups == 1:
                self.run_inline(module, symbol, blocks)
                return
            # A worker stays in the float mode that a kernel has set, so each mode has workers of its own.
            pool = thread_pool(threads, purpose=("kernels", flushes))
            context, function = pool.function(module, f"record_{symbol}")
            commands, finished = rt.HalCommandBuffer(pool.hal), pool.hal.create_semaphore(0)
            context.invoke(function, call_arguments(commands, blocks, groups), NO_RESULTS)
            commands.end()
            pool.hal.queue_execute(commands, [], [(finished, 1)])
            finished.wait(1)

        return launch
