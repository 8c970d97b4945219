"""The CPU's algorithms, on each side of the sizes at which they change their ways."""

import math

import pytest
import torch
import torch.nn.functional as F

import eager_iree

from ..backends.numpy_backend import NumpyBackend
from ..support import assert_matches_eager, with_gradients
from .test_selection import awkward

EXACT = {"rtol": 0, "atol": 0}


def channels_last(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("length", [1, 15, 33, 96, 97, 2047, 2100])
def test_orders_of_rows(length):
    def run(x):
        k = (length + 1) // 2
        order, middle = x.sort(stable=True), x.kthvalue(k)
        return *order, x.topk(k).values, x.topk(1).values, middle.values, x.gather(1, middle.indices[:, None])

    rows = [awkward(length), torch.randn(length), torch.zeros(length), -torch.arange(length).float()]
    assert_matches_eager(run, torch.stack(rows * 9), **EXACT)


def test_sort_spans_all_of_int64():
    x = torch.randint(-(2**63), 2**63 - 1, (2, 3000))
    x[:, :2] = torch.tensor([2**63 - 1, -(2**63)])
    assert_matches_eager(lambda x: (*x.sort(stable=True), x.median(1).values), x)


@pytest.mark.parametrize("length", [63, 8192, 20001])
def test_compaction_in_blocks(length):
    def run(mask):
        return mask.nonzero(), *(mask.nonzero_static(size=size) for size in (5, length + 3))

    assert_matches_eager(run, torch.rand(length) < 0.4)


def test_many_parts_share_launches(fuse):
    parts = [torch.randn(3, 1 + i % 20) for i in range(50)]
    assert_matches_eager(lambda parts: (torch.cat(parts, 1), torch.stack([x[1, 0] for x in parts])), parts, **EXACT)
    wrapped = eager_iree.wrap(parts)
    eager_iree.reset_stats()
    torch.cat(wrapped, 1)
    assert eager_iree.stats().launches == 5


@pytest.mark.parametrize("width", [5, 150])
def test_bags_with_padding_and_no_entries(width):
    def run(table, weights, rows, offsets):
        sums = F.embedding_bag(rows, table, offsets, mode="sum", per_sample_weights=weights, padding_idx=2)
        return sums, F.embedding_bag(rows, table, offsets, mode="mean", padding_idx=2)

    assert_matches_eager(run, torch.randn(6, width), torch.randn(30), torch.arange(30) % 6, torch.tensor([0, 0, 9, 30]))


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
@pytest.mark.parametrize("pad", [(1, 2, 2, 0), (7, -3, -1, 2)])
def test_padding_of_long_rows(mode, pad):
    assert_matches_eager(with_gradients(lambda x: F.pad(x, pad, mode)), torch.randn(2, 3, 5, 24))


@pytest.mark.parametrize("channels", [3, 9])
def test_grid_sampling(channels):
    run = with_gradients(lambda x, points: F.grid_sample(x, points, align_corners=False))
    assert_matches_eager(run, torch.randn(2, channels, 5, 6), torch.rand(2, 7, 8, 2) * 2.6 - 1.3)


def test_channels_last_group_norm():
    run = with_gradients(lambda x, weight, bias: F.group_norm(x, 3, weight, bias))
    assert_matches_eager(run, channels_last(2, 12, 5, 7) + 3, torch.randn(12), torch.randn(12), rtol=1e-4, atol=1e-4)


def test_long_reductions_in_any_layout():
    def run(x):
        return x.sum(), x.argmax(), x[..., :50].amax(), x.amin((0, 2, 3))

    assert_matches_eager(run, (channels_last(3, 4, 300, 160) * 2).round())


@pytest.mark.parametrize("device", [None, NumpyBackend])
def test_ctc_of_ragged_sequences(device):
    def run(scores, targets):
        return F.ctc_loss(scores.log_softmax(-1), targets, [30, 21, 4], [12, 0, 2], reduction="none")

    args = torch.randn(30, 3, 6, dtype=torch.float64), torch.randint(1, 6, (14,))
    assert_matches_eager(with_gradients(run), *args, device=device and device())


def test_quick_and_slow_formulas_meet_in_one_vector():
    sizes = torch.tensor(
        [0.0, -0.0, 1e-40, 0.7, 29.5, 30.0, 31.0, 127.0, 2.0**20, 2.0**20 + 1, 3e9, math.inf, math.nan]
    )
    x = torch.cat([sizes, -sizes, torch.randn(64)])
    assert_matches_eager(lambda x: (x.sin(), x.exp2(), x.log2()), x, rtol=1e-6, atol=1e-44)
    powers = 2.0 ** torch.arange(-149.0, 128)
    assert_matches_eager(lambda x: (x.log2(), x.log2().exp2()), powers, **EXACT)


@pytest.mark.parametrize("pool", [F.adaptive_max_pool2d, F.adaptive_avg_pool2d, F.max_pool2d, F.avg_pool2d])
def test_pools_and_their_gradients_in_both_layouts(pool):
    for x in torch.randn(2, 5, 6, 9), channels_last(2, 5, 6, 9), torch.randn(5, 7, 8):
        assert_matches_eager(with_gradients(lambda x: pool(x, (2, 3))), x)


@pytest.mark.parametrize("include_self", [False, True])
@pytest.mark.parametrize("count", [3, 40])
def test_a_scattered_mean_keeps_what_no_index_names(count, include_self):
    def run(x, index, source):
        made = x.scatter_reduce(0, index, source, "mean", include_self=include_self)
        return made, x.scatter_reduce_(0, index, source, "mean", include_self=include_self)

    assert_matches_eager(run, torch.randn(9, 4), torch.randint(6, (count, 4)), torch.randn(count, 4))


@pytest.mark.parametrize("order", [0, 1, 2, 2.5, -1, math.inf])
def test_sums_of_powers(order):
    assert_matches_eager(lambda *xs: torch._foreach_powsum(xs, order), torch.tensor([0, -2, 0.5]), torch.rand(4, 5))


@pytest.mark.parametrize("shape", [(), (1,), (5,), (2, 5)])
def test_a_rank_of_any_shape_with_and_without_routines(shape):
    for device in None, NumpyBackend():
        assert_matches_eager(lambda x: (*x.kthvalue(1), *x.median(-1)), torch.randn(shape), device=device)
