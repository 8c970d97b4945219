"""The dtypes that kernels see only as bits."""

import math

import pytest
import torch

from eager_iree import unwrap, wrap
from eager_iree.core.dtypes import FLOAT8
from tests.support import assert_matches_eager

UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]


@pytest.mark.parametrize("dtype", sorted(FLOAT8, key=str), ids=str)
def test_every_float8_and_every_tie_between_them(dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    assert_matches_eager(torch.Tensor.float, codes, rtol=0, atol=0)
    known = codes.float()[codes.float().isfinite()].unique()
    beyond = known[-1] + (known[-1] - known[-2]) * torch.tensor([0.5, 1, 2])
    x = torch.cat([known, known[1:] / 2 + known[:-1] / 2, beyond, torch.tensor([0, 1e-45, 3e38, math.inf, math.nan])])
    x = torch.cat([x, x.nextafter(torch.tensor(0.0)), x.nextafter(torch.tensor(math.inf))])
    x = torch.cat([x, -x])
    ours, theirs = unwrap(wrap(x).to(dtype)), x.to(dtype)
    assert (
        (ours.view(torch.uint8) == theirs.view(torch.uint8)) | (ours.float().isnan() & theirs.float().isnan())
    ).all()


def test_float8_moves_and_scaled_products():
    def compute(a, b, rows, columns):
        product = torch._scaled_mm(a, b.T, rows, columns, out_dtype=torch.float32)
        return (
            product,
            torch.cat([a, b])[torch.tensor([17, 2])].T.contiguous().bfloat16(),
            a == b,
            a.masked_select(a != b).float(),
        )

    a, b = (torch.randn(16, 32).to(torch.float8_e4m3fn) for _ in range(2))
    assert_matches_eager(compute, a, b, torch.rand(16, 1), torch.rand(1, 16))


@pytest.mark.parametrize("dtype", UNSIGNED, ids=str)
def test_unsigned_integers_with_their_highest_bit_set(dtype):
    def compute(x, y):
        converted = x.float(), x.double(), x.long(), x.bool(), x.double().mul(0.75).to(dtype)
        return (
            *converted,
            x * y,
            x == y,
            x ^ y,
            x[torch.tensor([2, 0])],
            x.sum(),
            torch.where(x != y, x, y),
            *x.sort(),
            x.unique(),
        )

    top = torch.iinfo(dtype).max
    x = torch.tensor([top, 0, top // 2 + 1, 1, top // 2, 12345], dtype=dtype)
    assert_matches_eager(compute, x, x.roll(2), rtol=0, atol=0)
