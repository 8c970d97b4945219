"""Buffers are freed promptly, and running out of them is survivable. `soak.py` has the long runs."""

import gc
import resource
from types import SimpleNamespace

import pytest
import torch

import eager_iree
from eager_iree import options, synchronize, wrap
from eager_iree.backends.drivers import open_driver
from eager_iree.runtime.memory import Pool, fitting

from . import soak
from .support import isolated


@pytest.mark.filterwarnings("ignore::eager_iree.FallbackWarning")
def test_a_dropped_tensor_frees_its_buffer_without_the_cycle_collector(fuse):
    def use():
        x = wrap(torch.ones(257, 129, requires_grad=True))
        y = (x * 2).t()[1:].tanh()
        y.sum().backward()
        with options(strict=False):
            torch.linalg.svdvals(y.detach())
        y.data_ptr()
        assert used() > before

    def used():
        return open_driver("cpu").pool_bytes()[0]

    gc.collect()
    gc.disable()
    try:
        before = used()
        for _ in range(2):  # While plans are being made, and then with them.
            use()
            synchronize()
            assert used() == before
    finally:
        gc.enable()


def test_an_impossible_allocation_raises_and_the_device_still_works(fuse):
    x = wrap(torch.ones(1))
    for _ in range(2):
        with pytest.raises(torch.OutOfMemoryError):
            result = x.expand(1 << 24, 1 << 24) + 1
            assert fuse, "without fuse, the call itself raises"
            result[0, 0].item()
        assert (x + 1).tolist() == [2]


def test_an_impossible_allocation_spares_the_ops_fused_with_it():
    x = wrap(torch.ones(1))
    with options(fuse=True):
        before = x.add_(1) * 3
        impossible = x.expand(1 << 24, 1 << 24) + 1
        x.mul_(5)
    with pytest.raises(torch.OutOfMemoryError):
        synchronize()
    assert (before.tolist(), x.tolist()) == ([6], [10])
    with pytest.raises(torch.OutOfMemoryError):
        impossible[0, 0].item()


def test_an_impossible_temporary_loses_no_write_of_its_region():
    x, y = wrap((torch.ones(1), torch.ones(4)))
    with options(fuse=True):
        total = (y * 2).sum().add(y).cumsum(0)
        impossible = (x.expand(1 << 24, 1 << 24) + total[:1]).cumsum(0).cumsum(1)[0, :1] + 0
        x.mul_(5)
    with pytest.raises(torch.OutOfMemoryError):
        synchronize()
    assert (total.tolist(), x.tolist()) == ([9, 18, 27, 36], [5])
    with pytest.raises(torch.OutOfMemoryError):
        impossible.item()


def test_a_growing_tensor_leaves_few_idle_blocks_beside_large_weights():
    pool = Pool(lambda nbytes: SimpleNamespace())
    weights = pool.take(fitting(1 << 30))
    for nbytes in range(1 << 20, 16 << 20, 1 << 16):
        pool.give_back(pool.take(fitting(nbytes)))
    assert pool.used == weights.size and pool.idle <= 36 << 20


@isolated
def test_memory_is_steady_and_idle_buffers_give_way(tmp_path):
    soak.training(200)

    x = wrap(torch.ones(1))
    for _ in range(2):
        assert (x.expand(100 << 20) + 1)[-1].item() == 2  # Its 400 MiB stay in the pool.
    with open("/proc/self/statm") as file:
        mapped = int(file.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (40 << 20), resource.getrlimit(resource.RLIMIT_AS)[1]))
    kept = x.expand(20 << 20) + 1
    with pytest.raises(torch.OutOfMemoryError):
        x.expand(200 << 20) + 1
        eager_iree.synchronize()
    assert kept[-1].item() == 2


@isolated
def test_small_buffers_of_many_sizes_are_not_kept(tmp_path):
    driver = open_driver("cpu")
    before = sum(driver.pool_bytes())
    for length in range(256, 15360, 512):
        batch = [wrap(torch.ones(length)) for _ in range(256)]
        del batch
    assert sum(driver.pool_bytes()) - before < 25 << 20


@pytest.mark.parametrize("plain", [False, True], ids=["wrapped", "plain"])
def test_a_loop_that_runs_ahead_of_the_compiler_holds_few_of_its_inputs(fuse, plain, tmp_path, monkeypatch):
    monkeypatch.setenv("EAGER_IREE_CACHE_DIR", str(tmp_path))
    backend, driver = eager_iree.EagerModeIREELinalgOnTensorsBackend("cpu"), open_driver("cpu")
    batch, total = torch.ones(4 << 20), wrap(torch.zeros(4 << 20), backend)
    before = most = driver.pool_bytes()[0]
    for _ in range(40):
        total += batch if plain else wrap(batch, backend)
        most = max(most, driver.pool_bytes()[0])
    assert total[-1].item() == 40 and most - before <= 7 * batch.nbytes
