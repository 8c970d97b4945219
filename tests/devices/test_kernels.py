"""The GPU schedules, and the arithmetic that they replace."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import eager_iree
from tests.support import assert_matches_eager, with_gradients

EXACT = {"rtol": 0, "atol": 0}
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -3.5, 0.49999997, 8388609.0, 1e-30, 3e38, -1e20]
SPECIAL += [math.inf, -math.inf, math.nan]


def whole_numbers(*shape):
    """Their sums are exact in any order."""
    return torch.randint(-4, 5, shape).float()


def assert_same_bits(function, *args, device):
    for actual, expected in zip(eager_iree.unwrap(function(*eager_iree.wrap(args, device))), function(*args)):
        torch.testing.assert_close(actual, expected, equal_nan=True, **EXACT)
        numbers = ~expected.isnan()
        assert torch.equal(actual.signbit()[numbers], expected.signbit()[numbers])


@pytest.mark.parametrize("shape", [(2, 3), (300, 7), (5, 129), (3, 1000), (9, 70_001), (70_001, 9)])
def test_reductions_with_teams_of_every_width(gpu, shape):
    def reduce(x):
        return x.sum(1), x.sum(0), x.sum(), x.amax(1), x.amax(0), x.argmax(1), x.cumsum(1), x.cumsum(0)

    assert_matches_eager(reduce, whole_numbers(*shape), device=gpu, **EXACT)


def test_rows_with_several_passes(gpu):
    def normalize(x, weight):
        return F.layer_norm(x, x.shape[-1:], weight), x.softmax(-1), x.log_softmax(0)

    for shape in (3, 5), (37, 384):
        assert_matches_eager(with_gradients(normalize), torch.randn(shape), torch.randn(shape[1]), device=gpu)


def test_a_long_sum_keeps_its_digits(gpu):
    assert_matches_eager(torch.sum, torch.full((1_000_003,), 0.1), device=gpu)


def test_more_work_than_workgroups(gpu):
    x = torch.randint(0, 100, (65535 * 128 + 1001,), dtype=torch.uint8)
    assert_matches_eager(lambda x: x.add_(1), x, device=gpu)


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1),
        (1, 300, 70),
        (70, 300, 2),
        (5, 17, 5),
        (32, 16, 64),
        (33, 50, 129),
        (5, 70_001, 6),
        (36, 520, 68),
        (1, 40_000, 1),
        (2, 516, 40),
        (1020, 20, 1024),
        (1021, 17, 1023),
    ],
)
def test_products_in_every_layout(gpu, sizes):
    m, k, n = sizes

    def multiply(a, b, turned_a, turned_b, bias):
        return a @ b, turned_a.t() @ b, F.linear(a, turned_b, bias)

    operands = map(lambda shape: whole_numbers(*shape), [(m, k), (k, n), (k, m), (n, k), (n,)])
    assert_matches_eager(multiply, *operands, device=gpu, **EXACT)


def test_products_of_views_that_are_out_of_line(gpu):
    def multiply(a, b):
        return a[:, 1:17] @ b[:16, 2:34], a[:, :16] @ b[:16, :32], F.linear(a[:1, 1:17], b[:, 4:20])

    assert_matches_eager(multiply, whole_numbers(8, 20), whole_numbers(20, 36), device=gpu, **EXACT)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_batched_products_in_other_types(gpu, dtype):
    for columns in 70, 72:
        left, right = whole_numbers(3, 9, 20), whole_numbers(3, 20, columns)
        assert_matches_eager(torch.bmm, left.to(dtype), right.to(dtype), device=gpu)


def test_a_tile_s_padding_spreads_no_nan(gpu):
    a, b = whole_numbers(7, 19), whole_numbers(19, 9)
    a[2, -1], b[-1, -1] = math.inf, math.nan
    assert_matches_eager(torch.mm, a, b, device=gpu, **EXACT)


def test_convolution_and_its_gradients(gpu):
    convolve = with_gradients(lambda x, weight: F.conv2d(x, weight, padding=1, stride=2))
    assert_matches_eager(convolve, torch.randn(2, 5, 9, 8), torch.randn(6, 5, 3, 3), device=gpu)


def test_a_long_scatter_runs_whole_and_in_order(gpu):
    def scatter(target, index, values):
        return target.index_put((index,), values, accumulate=True), target.scatter(0, index, values)

    count = 70_001
    assert_matches_eager(scatter, torch.zeros(9), torch.randint(9, (count,)), whole_numbers(count), device=gpu, **EXACT)


def test_sorted_scatters_with_rows_masks_and_every_reduction(gpu):
    def scatter(target, index, values, tokens):
        reduced = [target.scatter_reduce(1, index, values, kind) for kind in ("sum", "amax")]
        rows = torch.ops.aten.embedding_dense_backward(values.t().contiguous(), tokens, 40, 7, False)
        return reduced, rows, target.long().index_reduce(1, tokens, values.long() + 9, "amin")

    for length in 512, 1300:
        # Some targets have long runs, some have short ones, and the last have none.
        index = (torch.rand(3, length) ** 4 * 37).long()
        operands = whole_numbers(3, 40), index, whole_numbers(3, length), index[0].clone()
        assert_matches_eager(scatter, *operands, device=gpu, **EXACT)


@pytest.mark.parametrize(
    ("queries", "keys", "features", "causal"),
    [(1, 70, 8, False), (33, 130, 70, False), (100, 100, 36, True), (5, 90, 3, True)],
)
def test_attention_and_its_gradients(gpu, queries, keys, features, causal):
    attend = with_gradients(lambda *x: F.scaled_dot_product_attention(*x, is_causal=causal, enable_gqa=True))
    operands = [torch.randn(2, *shape, features) for shape in ((4, queries), (2, keys), (2, keys))]
    assert_matches_eager(attend, *operands, device=gpu)


def test_attention_with_hidden_rows_and_huge_masks(gpu):
    mask = torch.randn(40, 70, dtype=torch.float64)
    mask[3], mask[5, :66], mask[37] = -math.inf, -math.inf, mask[37] - 100

    def attend(*operands):
        return F.scaled_dot_product_attention(*operands, attn_mask=operands[0].new_empty(40, 70).copy_(mask))

    operands = [torch.randn(1, 2, length, 12, dtype=torch.float64) for length in (40, 70, 70)]
    assert_matches_eager(with_gradients(attend), *operands, device=gpu)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_quotients_and_roots_are_correctly_rounded(gpu, dtype):
    whole, limits = torch.arange(1, 1001, dtype=dtype), torch.finfo(dtype)
    special = torch.tensor([*SPECIAL, limits.max], dtype=dtype)
    x = torch.cat([whole, whole * 7, whole**2, torch.randn(3000, dtype=dtype), special, special, special * 0])
    y = torch.cat([whole, whole, whole, torch.randn(3000, dtype=dtype), special, special * 0, special])
    quotients, roots = eager_iree.unwrap((lambda x, y: (x / y, x.sqrt()))(*eager_iree.wrap((x, y), gpu)))
    with np.errstate(all="ignore"):
        assert np.array_equal(quotients.numpy(), x.numpy() / y.numpy(), equal_nan=True)
        assert np.array_equal(roots.numpy(), np.sqrt(x.numpy()), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int16, torch.float16, torch.bfloat16])
def test_narrow_types_of_any_length_leave_their_neighbours_alone(gpu, dtype):
    def write(x):
        x[1:-1:2] = x[0].clone()
        return x.float(), x[1:].clone(), x.to(torch.int32).to(dtype)

    for length in 3, 7, 130, 1001:
        assert_matches_eager(write, torch.randint(0, 100, (length,)).to(dtype), device=gpu, **EXACT)


def test_every_float16_converts_exactly(gpu):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    ties = (halves[:-1].float() + halves[1:].float()) / 2
    floats = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), torch.tensor([*SPECIAL, 65520.0])])
    assert_same_bits(lambda h, f: (h.float(), f.half()), halves, floats, device=gpu)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_exact_operations_keep_special_values(gpu, dtype):
    def compute(x, y):
        return x.round(), x.floor(), -x, x.abs(), x * 0, x + y, x.isnan().float(), x.to(torch.int64).double()

    values = torch.tensor(SPECIAL, dtype=dtype)
    assert_same_bits(compute, values[:, None], values, device=gpu)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_remainders_are_exact(gpu, dtype):
    values = torch.cat([torch.tensor([1.0, 3.0, -6.0, 1e-3]), torch.randn(40) * 10 ** torch.linspace(-8, 20, 40)])
    values = torch.cat([values, torch.tensor([0.0, math.inf, math.nan])]).to(dtype)
    assert_matches_eager(lambda x, y: (x.fmod(y), x.remainder(y)), values[:, None], values, device=gpu, **EXACT)


def test_float64_exp_and_log_are_right_to_the_last_digits(gpu):
    special = torch.tensor(SPECIAL, dtype=torch.float64)
    x = torch.cat([torch.linspace(-700, 720, 5001, dtype=torch.float64), special])
    y = torch.cat([x.exp(), 1 + torch.randn(1000, dtype=torch.float64) * 1e-6, special])
    assert_matches_eager(lambda x, y: (x.exp(), y.log()), x, y, device=gpu, rtol=1e-15, atol=0)


def test_powers_keep_their_digits(gpu):
    base = torch.cat([torch.rand(50) * 9, torch.tensor([0.0, 2.0, -2.0, 1.0, math.inf, math.nan])])
    exponent = torch.cat([torch.rand(50) * 30 - 10, torch.tensor([0.0, 10.0, 3.0, math.inf, math.nan])])
    assert_matches_eager(torch.pow, base[:, None], exponent, device=gpu, rtol=3e-7, atol=1e-37)


def test_integers_have_all_64_bits(gpu):
    def compute(x):
        return x // 7, x % 1000, x * 3, torch.arange(2**40, 2**40 + 4, out=torch.empty_like(x))

    assert_matches_eager(compute, torch.tensor([2**53 + 1, -(2**61) - 5, 2**31, 3]), device=gpu)
