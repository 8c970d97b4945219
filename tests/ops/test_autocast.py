"""Autocast reaches the products inside ops that it has no policy for."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import eager_iree

from ..backends.numpy_backend import NumpyBackend

NUMPY = NumpyBackend()


def _assert_as_close_as_eager(call, *args, dtype=torch.bfloat16):
    """Plain tensors go last, since wrapping one is what installs the interception."""
    with torch.no_grad(), torch.autocast("cpu", dtype):
        found = eager_iree.unwrap(call(*eager_iree.wrap(copy.deepcopy(args), NUMPY)))
        expected = call(*args)
    assert found.dtype == expected.dtype
    assert (found - expected).abs().max() <= 4 * torch.finfo(dtype).eps * expected.abs().max()
    return found.dtype


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("norm_first", [False, True])
def test_encoder_layer(norm_first, dtype):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    assert _assert_as_close_as_eager(lambda f, x: f(x), layer, x, dtype=dtype) == dtype
    _assert_as_close_as_eager(lambda f, x, mask: f(x, src_key_padding_mask=mask), layer, x, padding, dtype=dtype)


@pytest.mark.filterwarnings("ignore::eager_iree.FallbackWarning")
def test_pseudo_inverse():
    with eager_iree.options(strict=False):
        assert _assert_as_close_as_eager(torch.linalg.pinv, torch.randn(5, 8)) == torch.bfloat16


def test_affine_grid():
    grid = _assert_as_close_as_eager(lambda theta: F.affine_grid(theta, (2, 1, 4, 5), False), torch.randn(2, 2, 3))
    assert grid == torch.bfloat16


def test_bilinear():
    x = torch.randn(3, 4)
    _assert_as_close_as_eager(lambda f, x: f(x, x), nn.Bilinear(4, 4, 5), x)


def test_an_op_with_a_policy_keeps_it():
    x = torch.randn(30, 4)
    assert _assert_as_close_as_eager(lambda x: torch.cdist(x, x + 1), x) == torch.float32
