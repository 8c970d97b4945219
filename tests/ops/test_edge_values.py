"""Elementwise ops and their gradients at their kinks, and at NaN, infinities and signed zeros."""

import math

import pytest
import torch
from torch.nn import functional

import eager_iree

# A multiple of the widest vector, since PyTorch's scalar loops treat some of these in another way.
EDGES = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 3.0, -3.0, 6.0, 2.5, 25.0, -25.0, 200.0, math.inf, -math.inf, math.nan] * 4
UNARY = """relu relu6 elu selu celu leaky_relu hardtanh hardsigmoid hardswish hardshrink softshrink softplus mish
logsigmoid silu sigmoid logit frac round trunc sign angle nan_to_num sqrt rsqrt reciprocal"""
BINARY = "fmax fmin maximum minimum logaddexp logaddexp2 remainder floor_divide heaviside"


def _compare(names, run, *inputs):
    functions = {name: getattr(functional, name, None) or getattr(torch, name) for name in names.split()}
    actual = eager_iree.unwrap({name: run(f, *eager_iree.wrap(inputs)) for name, f in functions.items()})
    found = {}
    for name, function in functions.items():
        expected = run(function, *inputs)
        wrong = ~torch.isclose(actual[name], expected, max(2e-6, torch.finfo(expected.dtype).eps), 1e-6, equal_nan=True)
        if wrong.any():
            found[name] = torch.stack(torch.broadcast_tensors(*inputs, actual[name], expected), -1)[wrong][:2].tolist()
    assert not found, f"as (inputs, found, expected): {found}"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_unary_values(dtype):
    _compare(UNARY, lambda function, x: function(x), torch.tensor(EDGES, dtype=dtype))


def test_unary_gradients():
    def gradient(function, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(function(x), x, torch.ones_like(x))[0]

    _compare(UNARY, gradient, torch.tensor(EDGES))


def test_binary_values():
    x = torch.tensor(EDGES)
    _compare(BINARY, lambda function, a, b: function(a, b), x[:16, None], x)
