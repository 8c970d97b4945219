"""Attention, which is one kernel on the CPU and separate products elsewhere."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import eager_iree
from eager_iree.ops import attention
from tests.support import assert_matches_eager, with_gradients

flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def _operands(queries, keys, features, dtype=torch.float32):
    """Heads are interleaved, as in a model, and two query heads share each key head."""
    shapes = (queries, 4), (keys, 2), (keys, 2)
    return [torch.randn(2, length, heads, features, dtype=dtype).transpose(1, 2) for length, heads in shapes]


@pytest.mark.parametrize("in_blocks", [False, True])
@pytest.mark.parametrize("kind", ["causal", "masked"])
def test_attention_and_its_gradients(kind, in_blocks, monkeypatch):
    if in_blocks:
        monkeypatch.setattr(attention, "_BLOCK_SCORES", 600)
        monkeypatch.setattr(attention, "_MIN_QUERIES", 4)
        monkeypatch.setattr(attention, "MAX_HEAD_SIZE", 0)
    length = 19 + in_blocks
    mask = torch.rand(3, 1, length, length) > 0.3 if kind == "masked" else None

    def run(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=kind == "causal", enable_gqa=True)

    eager_iree.reset_stats()
    parts = (torch.randn(3, heads, length, 8) for heads in (4, 2, 2))
    assert_matches_eager(with_gradients(run), *parts)
    assert (eager_iree.stats().launches > 30) == in_blocks


@pytest.mark.parametrize("masked", [False, True])
def test_every_size_is_one_launch_of_one_kernel(masked, fuse):
    sizes = [*itertools.product((1, 3, 9, 67, 130), (1, 7, 97, 200), (1, 20)), (40, 50, 256), (2, 300, 255)]
    eager_iree.reset_stats()
    for number, (queries, keys, features) in enumerate(sizes):
        mask = torch.randn(2, 1, queries if number % 3 else 1, keys) if masked else None

        def run(query, key, value, mask, causal=number % 4 < 2):
            return flash(query, key, value, is_causal=causal, attn_mask=mask)

        assert_matches_eager(run, *_operands(queries, keys, features), mask)
    assert eager_iree.stats().launches == len(sizes)
    assert eager_iree.stats().compiles + eager_iree.stats().disk_hits <= 1


@pytest.mark.parametrize("queries", [1, 37])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_other_dtypes_round_the_exact_result(dtype, queries):
    operands = [*_operands(queries, 150, 24, dtype), torch.randn(queries, 150, dtype=dtype)]
    exact = F.scaled_dot_product_attention(*(x.double() for x in operands), enable_gqa=True)
    result = F.scaled_dot_product_attention(*eager_iree.wrap(operands), enable_gqa=True)
    torch.testing.assert_close(eager_iree.unwrap(result), exact.to(dtype))


@pytest.mark.parametrize("queries", [3, 37])
def test_hidden_rows_and_late_peaks(queries):
    mask = torch.zeros(queries, 300)
    mask[0] = -math.inf
    mask[1, :250] = -math.inf
    mask[2, 280] = 500.0
    assert_matches_eager(lambda *args: flash(*args[:3], attn_mask=args[3]), *_operands(queries, 300, 16), mask)


@pytest.mark.parametrize("queries", [2, 37])
def test_a_nan_stays_in_its_own_query(queries):
    query, key, value = _operands(queries, 120, 16)
    query[0, 1, 1, 5] = math.nan
    result = eager_iree.unwrap(flash(*eager_iree.wrap((query, key, value)))[0])
    assert torch.equal(result.isnan(), query.isnan().any(-1, keepdim=True).expand_as(result))


def test_wide_heads_take_separate_products():
    assert_matches_eager(flash, *_operands(5, 9, 264))


def test_operands_that_are_not_contiguous_are_copied():
    def run(query, key, value, mask):
        result = flash(*(x.requires_grad_() for x in (query, key, value)), attn_mask=mask.t())[0]
        return result, torch.autograd.grad(result.sum(), (query, key, value))

    assert_matches_eager(run, *_operands(5, 9, 8), torch.randn(9, 5))


def _gradients(grad, query, key, value, mask, causal):
    inputs = [x.detach().requires_grad_() for x in (query, key, value)]
    result = F.scaled_dot_product_attention(*inputs, mask, is_causal=causal, enable_gqa=True)
    return torch.autograd.grad(result, inputs, grad)


@pytest.mark.parametrize("masked", [False, True])
def test_gradients_of_every_size_are_one_launch_of_one_kernel(masked):
    sizes = [*itertools.product((1, 9, 67, 130), (1, 7, 97), (1, 20)), (40, 50, 256), (2, 300, 255), (70, 70, 80)]
    eager_iree.reset_stats()
    for number, (queries, keys, features) in enumerate(sizes):
        mask = torch.randn(2, 1, queries if number % 3 else 1, keys) if masked else None
        operands, causal = [torch.randn(2, 4, queries, features), *_operands(queries, keys, features)], number % 4 < 2
        settings = (mask, False) if masked else (None, causal)
        exact = _gradients(*(x.double() for x in operands), mask if mask is None else mask.double(), settings[1])
        found = eager_iree.unwrap(_gradients(*eager_iree.wrap([*operands, *settings])))
        for ours, theirs, right in zip(found, _gradients(*operands, *settings), exact):
            assert ours.stride() == theirs.stride()
            assert (ours - right).abs().max() <= 3 * (theirs - right).abs().max() + 1e-5
    assert eager_iree.stats().launches == 2 * len(sizes)
    assert eager_iree.stats().compiles + eager_iree.stats().disk_hits <= 2


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_gradients_in_other_dtypes_are_no_worse_than_eager(dtype):
    operands = [torch.randn(2, 4, 70, 24, dtype=dtype), *_operands(70, 110, 24, dtype)]
    exact = _gradients(*(x.double() for x in operands), None, True)
    found = eager_iree.unwrap(_gradients(*eager_iree.wrap(operands), None, True))
    for ours, theirs, right in zip(found, _gradients(*operands, None, True), exact):
        assert ours.dtype is dtype and (ours - right).norm() <= (theirs - right).norm() + 1e-12


def test_gradients_do_not_depend_on_the_threads():
    operands, found = eager_iree.wrap([torch.randn(2, 4, 200, 32), *_operands(200, 200, 32)]), []
    before = torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found.append(eager_iree.unwrap(_gradients(*operands, None, True)))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_one_tensor_may_be_every_operand():
    def run(x):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            x, x, x, x, *flash(x, x, x), 0, False
        )

    for length in (1, 11):
        assert_matches_eager(run, torch.randn(2, 2, length, 8))
