"""Reductions where torch-mlir and IREE alone are wrong: long sums, NaN, small integers, empty tensors."""

import math

import pytest
import torch

import eager_iree

from ..support import assert_matches_eager


def test_long_sums_stay_accurate(fuse):
    x = torch.full((1_000_000,), 0.1)
    wrapped = eager_iree.wrap(x)
    results = wrapped.sum(), wrapped.mean() * len(x), wrapped.cumsum(0)[-1], wrapped.view(-1, 4).sum(0).sum()
    assert [result.item() for result in results] == pytest.approx([x.double().sum().item()] * 4, rel=1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_accumulates_in_float32(dtype):
    assert_matches_eager(lambda x: (x.sum(), x.mean(), x @ x), torch.ones(5000, dtype=dtype), rtol=0, atol=0)


def test_first_nan_is_the_extreme(fuse):
    def run(x):
        return x.argmax(), x.argmin(1), *x.max(1), *x.min(0), *x.aminmax(), x.nansum(1), x.logsumexp(1)

    assert_matches_eager(run, torch.tensor([[1, math.nan, 9, math.nan], [-math.inf] * 4, [2, 7, 7, math.inf]]))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8])
def test_bytes_keep_their_sign(dtype):
    x = torch.tensor([3, 200, 255, 0, 128]).to(dtype)
    assert_matches_eager(lambda x: (x.sum(), x.max(), x.argmin(), x.cumsum(0), *x.sort(), *x.topk(2)), x)


def test_empty_and_scalar_operands(fuse):
    def run(empty, scalar):
        return empty @ empty.t(), empty.sum(1), empty.mean(), empty.prod(), scalar.argmax(), scalar.softmax(0)

    assert_matches_eager(run, torch.ones(2, 0), torch.tensor(3.0))
