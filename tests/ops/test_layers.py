"""Layers with their gradients, in cases that PyTorch's op database does not sample."""

import pytest
import torch
from torch.nn import functional

import eager_iree

from ..support import assert_matches_eager, with_gradients


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_interpolation_by_factors_that_do_not_divide(mode):
    for shape, factor in (((1, 2, 4, 5), (1.1, 2.1)), ((1, 2, 4, 130), (2.2, 1.005)), ((2, 1, 9, 7), (0.4, 0.7))):
        resize = with_gradients(lambda x, factor=factor: functional.interpolate(x, scale_factor=factor, mode=mode))
        assert_matches_eager(resize, torch.randn(shape), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dim", [0, 1])
def test_weight_norm(dim):
    normalize = with_gradients(lambda v, g: torch.ops.aten._weight_norm(v, g, dim))
    assert_matches_eager(normalize, torch.randn(4, 5), torch.randn((4, 1) if dim == 0 else (1, 5)))


def test_native_dropout_draws_eagers_mask():
    assert_matches_eager(with_gradients(lambda x: torch.native_dropout(x, 0.3, True)), torch.randn(5, 7))


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_ctc_loss_with_repeated_empty_and_impossible_targets(zero_infinity):
    def loss(x, targets):
        return functional.ctc_loss(x, targets, [6, 4, 5, 3], [3, 2, 0, 3], 0, "none", zero_infinity)

    targets = torch.tensor([[1, 1, 2], [3, 2, 0], [0, 0, 0], [2, 2, 2]])
    assert_matches_eager(with_gradients(loss), torch.randn(6, 4, 4).log_softmax(2), targets)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag_with_empty_bags_and_padding(mode):
    bags = with_gradients(lambda table, ids, at: functional.embedding_bag(ids, table, at, mode=mode, padding_idx=2))
    assert_matches_eager(bags, torch.randn(5, 3), torch.tensor([1, 4, 1, 2, 0, 2, 3]), torch.tensor([0, 0, 3, 4, 7]))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, i: functional.embedding_bag(i, x),
        lambda x, i: functional.max_unpool1d(x[:1, :2], i, 2),
        lambda x, i: functional.multi_margin_loss(x[:2], i[0]),
        lambda x, i: functional.multilabel_margin_loss(x[:1, :2], i),
        lambda x, i: functional.binary_cross_entropy(x + 9, x),
    ],
)
def test_values_out_of_range_raise_pytorchs_error(call):
    plain = torch.rand(3, 3), torch.tensor([[0, 10**6]])
    with pytest.raises((RuntimeError, IndexError)) as expected:
        call(*plain)
    with pytest.raises(expected.type) as actual:
        eager_iree.unwrap(call(*eager_iree.wrap(plain)))
    assert str(actual.value) == str(expected.value)


EMPTY = {
    "avg_pool": lambda x: functional.avg_pool2d(x, 2),
    "adaptive_max_pool": lambda x: functional.adaptive_max_pool2d(x, 3),
    "adaptive_avg_pool": lambda x: functional.adaptive_avg_pool2d(x, 3),
    "interpolate": lambda x: functional.interpolate(x, (3, 5), mode="bilinear"),
    "grid_sample": lambda x: functional.grid_sample(x, x[..., :2], align_corners=True),
    "huber_loss": lambda x: functional.huber_loss(x, x * 2),
    "mse_loss": lambda x: functional.mse_loss(x, x * 2),
    "group_norm": lambda x: functional.group_norm(x, 2),
    "cdist": lambda x: torch.cdist(x.permute(1, 2, 3, 0), x.permute(1, 2, 3, 0), 1),
}


@pytest.mark.parametrize("name", EMPTY)
def test_an_empty_batch(name):
    assert_matches_eager(with_gradients(EMPTY[name]), torch.ones(0, 2, 4, 4))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag_without_indices(mode):
    bags = with_gradients(lambda table, ids, at: functional.embedding_bag(ids, table, at, mode=mode))
    assert_matches_eager(bags, torch.randn(5, 3), torch.zeros(0, dtype=torch.int64), torch.tensor([0, 0]))


def test_ctc_loss_refuses_targets_for_another_batch():
    x, targets = eager_iree.wrap((torch.randn(6, 3, 4), torch.ones(2, 2, dtype=torch.int64)))
    with pytest.raises(RuntimeError, match="size 3 at dimension 0"):
        functional.ctc_loss(x, targets, [6, 6, 6], [2, 2, 2])
