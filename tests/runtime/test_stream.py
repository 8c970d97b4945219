"""The CPU's launches overlap Python, and must look as if they did not."""

from pathlib import Path

import pytest
import torch

import eager_iree
from eager_iree import native
from eager_iree.runtime.cpu.driver import thread_count
from tests.faults.support import wait_until
from tests.support import assert_matches_eager, run_python

LARGE = (700, 1001)


@pytest.fixture(autouse=True, params=[2, 4], ids="{} threads".format)
def _threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def test_large_and_small_launches_keep_their_order(fuse):
    def run(x):
        totals = []
        for step in range(300):
            x.add_(1)
            x[step, :5] = x[step + 1, 5:10] - step
            if step % 50 == 0:
                totals.append((x.t() - x[0, 0]).contiguous().sum(0))
        return totals

    assert_matches_eager(run, torch.randint(9, LARGE))


def test_a_plain_operand_may_change_right_after_its_use(fuse):
    total, plain = eager_iree.wrap(torch.zeros(LARGE)), torch.zeros(LARGE)
    for step in range(20):
        total.add_(plain.fill_(step))
    assert eager_iree.unwrap(total).unique().tolist() == [190]


def test_an_upload_does_not_overtake_a_launch_that_reads_its_block():
    results = [eager_iree.wrap(torch.full(LARGE, float(step))) * 2 for step in range(20)]
    assert [eager_iree.unwrap(result).unique().item() for result in results] == list(range(0, 40, 2))


def test_the_thread_count_can_change_between_launches():
    x = eager_iree.wrap(torch.zeros(LARGE))
    for step in range(30):
        torch.set_num_threads(1 + step % 3)
        x.add_(1)
    assert eager_iree.unwrap(x).unique().tolist() == [30]


def test_results_do_not_depend_on_the_thread_count():
    a, b = eager_iree.wrap((torch.randn(LARGE), torch.randn(LARGE)))
    results = []
    for count in (torch.get_num_threads(), 1):
        torch.set_num_threads(count)
        results.append(eager_iree.unwrap((a.sum(), a.sum(0), a @ b.t(), a.softmax(1))))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_signal_handler_may_launch_in_the_middle_of_a_launch():
    source = f"""
        import signal, torch, eager_iree
        torch.set_num_threads({torch.get_num_threads()})
        large, small, other = eager_iree.wrap([torch.zeros{LARGE}, torch.zeros(3), torch.zeros(3)])
        for _ in range(2):
            eager_iree.unwrap([x.add_(0) for x in (large, small, other)])
        calls = []

        def handler(*_):
            calls.append(other.add_(1))
            if len(calls) % 7 == 0:
                eager_iree.synchronize()
            signal.setitimer(signal.ITIMER_REAL, 1e-4)

        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 1e-4)
        for step in range(20_000):
            (small if step % 20 else large).add_(1)
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        counts = [eager_iree.unwrap(x).unique().item() for x in (large, small, other)]
        assert calls and counts == [1000, 19_000, len(calls)], counts
    """
    run_python(source)


@pytest.mark.skipif(native.load() is None, reason="the workers are the native core's")
def test_the_workers_sleep_when_there_is_no_work():
    x = eager_iree.wrap(torch.zeros(LARGE))
    for _ in range(3):
        eager_iree.unwrap(x.add_(1))
        wait_until(lambda: not native.core.awake_workers(), seconds=60)
    assert eager_iree.unwrap(x).unique().tolist() == [3]
    names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    assert names.count("eager_iree\n") >= thread_count() - 1


@pytest.mark.filterwarnings("ignore::eager_iree.FallbackWarning")
def test_a_kernel_with_more_storages_than_a_slot_holds_falls_back():
    x, indices = eager_iree.wrap((torch.full([1] * 60, 7.0), [torch.zeros(1, dtype=torch.int64) for _ in range(60)]))
    eager_iree.reset_stats()
    with eager_iree.options(strict=False):
        assert x[tuple(indices)].tolist() == [7]
    assert "a launch holds" in eager_iree.stats().fallback_reasons["aten.index.Tensor"]


@pytest.mark.parametrize("rows", [2000, 60_000], ids=["copied", "borrowed"])
@pytest.mark.parametrize(
    "use", [torch.add, lambda x, column: x.clone().copy_(column), lambda x, column: x * (x @ column)[0]]
)
def test_a_strided_plain_operand_may_change_right_after_its_use(fuse, rows, use):
    x = eager_iree.wrap(torch.ones(4_000_000 // rows, rows))
    expected = use(torch.ones(1, rows), torch.ones(rows))[0, 0]
    for _ in range(6):
        table = torch.ones(rows, 8)
        result = use(x, table[:, 0])
        table.fill_(-5)
        assert eager_iree.unwrap(result).eq(expected).all()
