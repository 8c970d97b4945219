"""Means, variances and normalisations of constant, huge and tiny values; attention's gradient under a huge mask."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import eager_iree
from eager_iree.ops import moments

from ..backends.numpy_backend import NumpyBackend
from ..support import assert_matches_eager


@pytest.fixture(params=["float64", "no_float64"])
def device(request, monkeypatch):
    """A new backend has no plans, so its rules see what the device is said to lack."""
    if request.param == "float64":
        return None
    monkeypatch.setattr(moments, "has_float64", lambda: False)
    return NumpyBackend()


@pytest.mark.parametrize("shape, dim", [((3, 33), 1), ((33, 3), 0), ((140_001,), 0)])
def test_deviation_has_the_whole_range(device, shape, dim):
    for size in (1e-36, 1e-25, 1e-12, 1.0, 1e12, 1e25, 5e37):
        x = (torch.randn(shape).clamp(-3, 3) + 1) * size
        assert_matches_eager(lambda x: torch.std_mean(x, dim), x, device=device, rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_constants_have_no_variance(device, dtype):
    values = torch.tensor([0.7, 100.1, -1e-30, 1e25, torch.finfo(dtype).max, torch.finfo(dtype).min], dtype=dtype)
    variance, mean = torch.var_mean(eager_iree.wrap(values[:, None].repeat(1, 777), device), 1)
    assert variance.tolist() == [0] * len(values) and mean.tolist() == values.tolist()


def test_variance_is_accurate_beside_an_offset_or_an_outlier(device):
    x = torch.randn(3, 1000)
    x[0] += 1e6
    x[1, 0] = 1e6
    x[2] = 1 + (x[2] > 0) * 2.0**-23
    assert_matches_eager(lambda x: torch.var_mean(x, 1), x, device=device, rtol=1e-6, atol=0)


def test_variance_of_what_is_not_finite_is_nan(device):
    x = torch.tensor([[1, 2, torch.inf], [torch.nan, 1, 2], [torch.inf, -torch.inf, 0], [1, 2, 3]])
    assert_matches_eager(lambda x: (x.var(1), torch.var_mean(x[:2], 1), x[:, :1].var(1)), x, device=device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_constant_rows_normalise_to_zero(dtype):
    x = eager_iree.wrap(torch.tensor([0.7, 100.1, 1234.567, -3e4], dtype=dtype).view(4, 1, 1).repeat(1, 4, 75))
    results = [F.layer_norm(x, (4, 75), eps=1e-12), F.group_norm(x, 2), F.instance_norm(x)]
    results.append(F.batch_norm(x.transpose(0, 1), None, None, training=True))
    assert not any(result.count_nonzero() for result in eager_iree.unwrap(results))


def test_rows_of_the_lowest_number_normalise_to_zero():
    x = torch.tensor([[torch.finfo().min], [1e37]]).repeat(1, 300)
    assert_matches_eager(lambda x: F.layer_norm(x, (300,)), x)


def test_long_constant_rows_normalise_to_zero():
    x = eager_iree.wrap(torch.full((1, 2, 300, 301), 1234.567), NumpyBackend())
    assert not F.group_norm(x, 1, eps=1e-12).count_nonzero()


def test_norm_of_one_element_is_not_squared():
    assert_matches_eager(lambda x: x.norm(dim=1), torch.tensor([[-1e25], [1e-25]]), rtol=0, atol=0)


@pytest.mark.parametrize("fill", [torch.finfo(torch.float32).min, -torch.inf])
def test_attention_gradient_of_a_wholly_masked_row(fill):
    tensors, mask = [torch.randn(2, 2, 9, 8) for _ in range(4)], torch.zeros(2, 1, 9, 9)
    mask[0, :, :3] = mask[1, :, :, 6:] = fill

    def gradients(grad, mask, *inputs):
        inputs = [x.requires_grad_() for x in inputs]
        return torch.autograd.grad(F.scaled_dot_product_attention(*inputs, mask), inputs, grad)

    operands = (tensors[0], mask, *tensors[1:])
    with sdpa_kernel(SDPBackend.MATH):
        exact = gradients(*(x.double() for x in operands))
    torch.testing.assert_close(eager_iree.unwrap(gradients(*eager_iree.wrap(operands))), [x.float() for x in exact])
