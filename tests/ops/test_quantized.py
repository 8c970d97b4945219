"""Products with integer weights. Inputs are whole numbers and scales are powers of two, so results must be exact."""

import pytest
import torch
import torch.nn.functional as F

import eager_iree
from tests.backends.numpy_backend import NumpyBackend
from tests.support import assert_matches_eager

from .test_products import EXACT, whole

aten = torch.ops.aten


def signed_bytes(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def powers_of_two(*shape, dtype=torch.float32):
    return (2.0 ** torch.randint(-2, 2, shape)).to(dtype)


def int4_operands(m, k, n, group, dtype=torch.float32):
    packed = aten._convert_weight_to_int4pack_for_cpu(torch.randint(16, (n, k), dtype=torch.int32), 1)
    return whole(m, k, dtype=dtype), packed, group, powers_of_two(k // group, n, 2, dtype=dtype)


@pytest.mark.parametrize(("dtype", "transposed"), [(torch.int8, False), (torch.uint8, True)], ids=str)
def test_int_mm(dtype, transposed):
    for m, k, n in [(1, 801, 130), (7, 385, 17), (13, 5, 49), (270, 70, 201), (30, 1203, 1)]:
        a, b = signed_bytes(m, k).view(dtype), signed_bytes(n, k).t() if transposed else signed_bytes(k, n)
        # Without dot instructions, PyTorch's own kernel may saturate.
        assert torch.equal(eager_iree.unwrap(torch._int_mm(*eager_iree.wrap((a, b)))), a.int() @ b.int())


def test_int8_weights():
    for m, k, n in [(1, 800, 131), (5, 48, 9), (40, 416, 70), (20, 32, 1)]:
        operands = whole(m, k, dtype=torch.bfloat16), signed_bytes(n, k), powers_of_two(n, dtype=torch.bfloat16)
        assert_matches_eager(torch._weight_int8pack_mm, *operands, **EXACT)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_int4_weights(dtype):
    for sizes in [(1, 256, 192, 32), (3, 512, 80, 256), (7, 320, 112, 64), (530, 256, 16, 128)]:
        assert_matches_eager(aten._weight_int4pack_mm_for_cpu, *int4_operands(*sizes, dtype), **EXACT)


def test_int4_weights_keep_infinities():
    x, *rest = int4_operands(2, 64, 64, 32, torch.bfloat16)
    x[1, 40] = torch.inf
    assert_matches_eager(aten._weight_int4pack_mm_for_cpu, x, *rest, **EXACT)


def test_int4_weights_are_packed_as_pytorch_packs_them():
    weight = torch.randint(16, (144, 6), dtype=torch.int32)
    assert_matches_eager(aten._convert_weight_to_int4pack_for_cpu, weight, 1)


def test_scales_that_are_too_few_are_never_read():
    x, packed, group, factors = eager_iree.wrap(int4_operands(2, 64, 16, 32))
    with pytest.raises(eager_iree.UnsupportedOpError):
        aten._weight_int4pack_mm_for_cpu(x, packed, group, factors[:1])


def test_a_backend_without_these_kernels_sums_the_terms():
    backend = NumpyBackend()
    assert_matches_eager(aten._weight_int4pack_mm_for_cpu, *int4_operands(3, 64, 80, 32), device=backend, **EXACT)
    operands = whole(3, 32), signed_bytes(5, 32), powers_of_two(5)
    assert_matches_eager(torch._weight_int8pack_mm, *operands, device=backend, **EXACT)


@pytest.mark.parametrize("fuse", [False, True])
def test_a_product_reads_the_bytes_of_a_converted_weight(fuse):
    x, weight = whole(3, 64), signed_bytes(40, 64)
    expected = F.linear(x, weight.float())
    x, weight = eager_iree.wrap((x, weight))
    with eager_iree.options(fuse=fuse):
        for _ in range(4):  # The native core takes over on the way.
            eager_iree.reset_stats()
            result = F.linear(x, weight.to(x.dtype))
            assert eager_iree.stats().launches == 1
            assert torch.equal(eager_iree.unwrap(result), expected)


def test_a_converted_weight_keeps_its_values():
    def run(x, weight):
        before = weight.float()
        product = F.linear(x, before)
        later = weight.float()
        weight.zero_()
        return before, product, F.linear(x, later)

    for _ in range(3):
        assert_matches_eager(run, whole(3, 64), signed_bytes(40, 64), **EXACT)
