"""What runs as a kernel, and how few kernels there are."""

import pytest
import torch

import eager_iree
from tests.support import assert_matches_eager


def kernels_built(action):
    eager_iree.reset_stats()
    action()
    stats = eager_iree.stats()
    return stats.compiles + stats.disk_hits


@pytest.fixture
def put():
    """Moves to a backend that has no kernels yet."""
    backend = eager_iree.EagerModeIREELinalgOnTensorsBackend("cpu")
    return lambda x: eager_iree.wrap(x, backend)


def test_one_kernel_serves_all_sizes_ranks_offsets_and_numbers(put):
    def run():
        for shape in [(8,), (1,), (3, 5), (2, 3, 4, 5, 6), (300_000,), ()]:
            for number in (0.5, -3.0, 1e30, 7):
                put(torch.randn(shape)) * number
        put(torch.randn(6, 10))[2:, 3:] * 2.0

    assert kernels_built(run) == 1


def test_one_kernel_serves_all_linear_layers(put):
    def run():
        for m, k, n in [(5, 8, 3), (1, 384, 384), (200, 1000, 70)]:
            torch.nn.functional.linear(*map(put, (torch.randn(m, k), torch.randn(n, k), torch.randn(n))))

    assert kernels_built(run) == 1


def test_views_launch_and_copy_nothing():
    x = eager_iree.wrap(torch.randn(4, 6))
    eager_iree.reset_stats()
    views = [x.t(), x[1:, ::2], x.view(2, 12), x[0].expand(3, 6), x.unfold(1, 2, 2), *x.split(2), x.diagonal()]
    stats = eager_iree.stats()
    assert (stats.launches, stats.bytes_to_device, stats.bytes_to_host) == (0, 0, 0)
    x.zero_()
    assert all(not eager_iree.unwrap(view).any() for view in views)


def test_values_stay_on_the_device_between_ops():
    x = eager_iree.wrap(torch.randn(64, 64))
    eager_iree.reset_stats()
    (x @ x + x).relu().sum().item()
    stats = eager_iree.stats()
    assert (stats.launches, stats.bytes_to_device, stats.bytes_to_host) == (4, 0, 4)


def test_t5_shift_right(fuse):
    def shift_right(x):
        out = x.new_zeros(1, 4)
        out[:, 1:] = x[:, :-1].clone()
        out[:, 0] = 0
        return out

    assert eager_iree.unwrap(shift_right(eager_iree.wrap(torch.tensor([[5, 6, 7, 8]])))).tolist() == [[0, 5, 6, 7]]


def test_gather_with_a_smaller_index():
    x, index = torch.randn(12, 128, 512), torch.randint(512, (1, 128, 128))
    assert_matches_eager(lambda x, index: x.gather(-1, index), x, index)
    with pytest.raises(RuntimeError, match="same number of dimensions"):
        eager_iree.wrap(x).gather(-1, eager_iree.wrap(index[0]))


@pytest.mark.parametrize("side", [5, 600])
def test_a_kernel_that_reads_what_it_writes(side, fuse):
    def run(x):
        x[1:] = x[:-1] * 2
        x.copy_(x + x.t())
        x[:, 0].add_(x[:, 1])
        x.sub_(x[0].clone()).div_(x.abs().amax(1, keepdim=True) + 1)
        return x.addmm_(x.t().clone().sign(), x.clone().sign())

    assert_matches_eager(run, torch.randint(9, (side, side)).float())


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int64], ids=str)
def test_transposed_operands(dtype):
    x = torch.randint(3, (3, 37, 150)).to(dtype)
    assert_matches_eager(
        lambda x: (x.mT.contiguous(), x[:, :, :37] * x[:, :, 1:38].mT, x.movedim(0, 2).contiguous()), x
    )


def test_long_sums_are_accurate():
    assert_matches_eager(lambda x: (x.sum(), x.view(-1, 4).sum(0), x.view(4, -1).mean(1)), torch.full((10**6,), 0.1))
