"""Scatters, masks and sorting, at the sizes and with the values that OpInfo's samples leave out."""

import math

import pytest
import torch

import eager_iree

from ..support import assert_matches_eager


def awkward(*shape):
    """Many ties, with both zeros, infinities and NaN."""
    pool = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 1.5, -1.5, 3.0, -7.0])
    return pool[torch.randint(len(pool), shape)]


def test_sort_is_stable_and_puts_nan_last(fuse):
    def run(x):
        orders = [x.sort(stable=True, **options) for options in ({}, {"descending": True}, {"dim": 0})]
        return [tuple(result) for result in (*orders, x.nanmedian(1), x.median(0), x.cummax(1))]

    assert_matches_eager(run, awkward(3, 1000))


@pytest.mark.parametrize("k", [1, 50, 256, 300])
def test_topk_of_long_rows(k):
    x = torch.stack([torch.randperm(50257), torch.arange(50257)]).float() - 20000
    assert_matches_eager(lambda x: (*x.topk(k), *x.topk(k, largest=False)), x)


def test_topk_gives_distinct_places_of_equal_values():
    x = awkward(2, 3000)
    values, places = eager_iree.unwrap(tuple(eager_iree.wrap(x).topk(200, largest=False)))
    torch.testing.assert_close(values, x.topk(200, largest=False).values)
    assert torch.equal(places, x.argsort(stable=True)[:, :200])


def test_topk_compiles_nothing_for_new_lengths():
    def run(length):
        eager_iree.wrap(torch.randn(2, length)).topk(5)
        found = eager_iree.stats()
        return found.compiles + found.disk_hits

    before = run(50257)
    assert [run(length) for length in (600, 4096, 32128, 151936, 40)] == [before] * 5


def test_masks_read_and_write(fuse):
    def run(x, mask, rows):
        picked = x[mask], x[:, mask[0]], x.masked_select(mask), mask.nonzero(), x.masked_scatter(mask, x * 2)
        x[mask] = 0.5
        x[mask[:, 0], 1:] += 1
        x.index_put_((rows,), x[0].clone(), accumulate=True)
        return picked

    assert_matches_eager(run, torch.randn(40, 70), torch.rand(40, 70) < 0.3, torch.tensor([3, -1, 3, 0]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_repeated_indices_accumulate(dtype):
    def run(x, index, source):
        spread = index[:, None].expand_as(source)
        return (
            x.index_add(0, index, source),
            x.scatter_reduce(0, spread, source, "amax"),
            x.scatter_add_(0, spread, source),
        )

    x, source = (torch.randint(3, shape).to(dtype) for shape in ((50, 33), (2000, 33)))
    assert_matches_eager(run, x, torch.randint(50, (2000,)), source)


def test_in_place_scatter_is_one_launch_after_its_guard():
    x, index, row = eager_iree.wrap((torch.zeros(1000, 64), torch.tensor([7]), torch.ones(1, 64)))
    eager_iree.reset_stats()
    x.index_copy_(0, index, row)
    assert eager_iree.stats().launches == 2
    assert eager_iree.unwrap(x).sum(1).nonzero().tolist() == [[7]]


@pytest.mark.parametrize("bad", [4, -5, 10**6])
@pytest.mark.parametrize(
    "write",
    [
        lambda x, i: x.index_put_((i,), torch.ones(2)),
        lambda x, i: x.scatter_(0, i, 1.0),
        lambda x, i: x.scatter_add_(0, i, torch.ones(2)),
        lambda x, i: x.index_add_(0, i, torch.ones(2)),
        lambda x, i: x.index_fill_(0, i, 1.0),
        lambda x, i: x.put_(i, torch.ones(2)),
        lambda x, i: x.take(i),
        lambda x, i: x.gather(0, i),
        lambda x, i: x[i],
    ],
)
def test_bad_index_raises_and_writes_nothing(write, bad):
    index = torch.tensor([1, bad])
    with pytest.raises((IndexError, RuntimeError)) as expected:
        write(torch.zeros(4), index)
    x = eager_iree.wrap(torch.zeros(4))
    with pytest.raises(expected.type, match="out of"):
        write(x, eager_iree.wrap(index))
    assert x.tolist() == [0] * 4


def test_lookups_among_many():
    def run(x, pool):
        found = torch.isin(x, pool), torch.isin(x, pool[:3], invert=True), torch.searchsorted(pool.sort().values, x)
        return *found, x.bincount(), x.repeat_interleave(x % 3), *x.unique(return_inverse=True, return_counts=True)

    assert_matches_eager(run, torch.randint(5000, (700,)), torch.randint(5000, (2000,)))
