"""A GPU rounds each product of a fused region, as the CPU does."""

import torch

import eager_iree
from tests.compiler.test_rounding import differences, softmaxes
from tests.support import assert_matches_eager


def test_a_fused_product_is_the_same_in_each_use(gpu):
    a, b = torch.randn(2, 5, 33)
    with eager_iree.options(fuse=True):
        assert_matches_eager(differences, a, b, a * b, device=gpu, rtol=0, atol=0)
        assert_matches_eager(softmaxes, a * 1e11, device=gpu)
