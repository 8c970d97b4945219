"""Convolutions of every geometry, with whole numbers, so that results must be exact."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import eager_iree
from tests.ops.test_products import EXACT, threads, whole  # noqa: F401
from tests.support import assert_matches_eager

FORMATS = [torch.contiguous_format, torch.channels_last]


def laid_out(x, channels_last):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x


def convolve(x, weight, bias=None, transposed=False, **settings):
    return getattr(F, f"conv{'_transpose' * transposed}{x.ndim - 2}d")(x, weight, bias, **settings)


def random_case(seed, rank, groups, inputs, outputs):
    """The shapes of an input and a weight, and the settings."""
    choose = random.Random(seed).choice
    kernel, stride, dilation, padding = (
        [choose(values) for _ in range(rank)] for values in ((1, 2, 3, 3, 5), (1, 1, 2, 3), (1, 1, 2), (0, 1, 1, 4))
    )
    extra = {1: (0, 5, 70, 3000), 2: (0, 3, 14, 35), 3: (0, 2, 9)}[rank]
    space = [max(1, (k - 1) * d + 1 - 2 * p) + choose(extra) for k, d, p in zip(kernel, dilation, padding)]
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return (choose((1, 2)), groups * inputs, *space), (groups * outputs, inputs, *kernel), settings


@pytest.mark.parametrize(
    ("x", "weight", "settings"),
    [
        ((2, 50, 19, 37), (9, 50, 3, 3), {"padding": 1}),
        ((1, 3, 30, 41), (8, 3, 7, 5), {"stride": (2, 3), "padding": (3, 0)}),
        ((2, 6, 17, 16), (12, 2, 3, 2), {"dilation": 2, "stride": 2, "groups": 3}),
        ((2, 5, 9, 40), (5, 1, 3, 3), {"padding": 1, "groups": 5}),
        ((3, 8, 6, 6), (4, 8, 1, 1), {"stride": 2}),
        ((2, 17, 9, 10), (18, 17, 3, 3), {"stride": 2, "padding": 1}),
    ],
)
@pytest.mark.parametrize("memory_format", FORMATS, ids=str)
def test_convolution_and_its_gradients(x, weight, settings, memory_format):
    def run(x, weight, bias):
        inputs = [value.requires_grad_() for value in (x, weight, bias)]
        y = F.conv2d(*inputs, **settings)
        return y, torch.autograd.grad(y, inputs, whole(*y.shape))

    operands = (whole(*shape).contiguous(memory_format=memory_format) for shape in (x, weight))
    assert_matches_eager(run, *operands, whole(weight[0]), **EXACT)


@pytest.mark.parametrize(("groups", "inputs", "outputs"), [(19, 1, 1), (3, 2, 2), (1, 37, 70), (2, 5, 17)])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.usefixtures("threads")
def test_random_geometries(groups, inputs, outputs, channels_last):
    for seed in range(24):
        x, weight, settings = random_case(seed, 1 + seed % 3, groups, inputs, outputs)
        operands = (laid_out(whole(*shape), channels_last and len(x) > 3) for shape in (x, weight))
        assert_matches_eager(lambda x, weight, settings=settings: convolve(x, weight, **settings), *operands, **EXACT)


@pytest.mark.parametrize(
    ("x", "kernel", "dilation"),
    [
        ((1, 2, 70000), (3,), 9000),
        ((1, 2, 90000), (3,), 40000),
        ((1, 17, 90, 2300), (9, 3), 8),
        ((1, 2, 1500), (1100,), 1),
    ],
)
def test_depthwise_windows_about_as_large_as_the_scratch(x, kernel, dilation):
    for channels_last in {False, len(x) > 3}:
        operands = laid_out(whole(*x), channels_last), whole(x[1], 1, *kernel)
        assert_matches_eager(
            lambda x, w: convolve(x, w, dilation=dilation, padding=2, groups=len(w)), *operands, **EXACT
        )


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("memory_format", FORMATS, ids=str)
def test_other_dtypes(dtype, memory_format):
    x = whole(1, 18, 9, 21, dtype=dtype).contiguous(memory_format=memory_format)
    for groups in 1, 18:
        weight = whole(18, 18 // groups, 3, 3, dtype=dtype).sign()
        assert_matches_eager(lambda x, w: F.conv2d(x, w, None, 2, 1, 1, 18 // w.shape[1]), x, weight, **EXACT)


@pytest.mark.parametrize("groups", [1, 8])
def test_padding_is_zero_whatever_lies_beside_the_input(groups):
    x = torch.full((1, 8, 12, 30), math.nan)
    x[..., 1:-1, 1:-1] = whole(1, 8, 10, 28)
    weight = whole(8, 8 // groups, 3, 3)
    assert_matches_eager(lambda x, w: F.conv2d(x[..., 1:-1, 1:-1], w, padding=1, groups=groups), x, weight, **EXACT)


@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize(("pad", "value", "launches"), [((0, 1, 2, 1), 0, 1), ((-1, 2, 1, -2), 0, 1), ((1, 1), 2, 3)])
def test_a_fused_block_with_zero_padding_is_one_launch(groups, pad, value, launches):
    def block(x, weight, mean, variance):
        y = F.conv2d(F.pad(x, pad, value=value), weight, stride=2, padding=1, groups=groups)
        return F.relu6(F.batch_norm(y, mean, variance, eps=1))

    operands = whole(1, 8, 11, 40), whole(8, 8 // groups, 3, 3), whole(8), torch.full((8,), 3.0)
    with eager_iree.options(fuse=True):
        assert_matches_eager(block, *operands, **EXACT)
        wrapped = eager_iree.wrap(operands)
        eager_iree.reset_stats()
        eager_iree.unwrap(block(*wrapped))
    assert eager_iree.stats().launches == launches


def test_a_padded_input_that_is_kept_is_whole():
    def run(x, weight):
        padded = F.pad(x, (1, 1, 1, 1))
        return F.conv2d(padded, weight), padded

    with eager_iree.options(fuse=True):
        assert_matches_eager(run, whole(1, 8, 5, 6), whole(8, 8, 3, 3), **EXACT)
