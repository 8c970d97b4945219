"""Products at sizes that cross every tile's edge, with whole numbers, so that results must be exact."""

import itertools

import pytest
import torch

import eager_iree
from tests.support import assert_matches_eager

EXACT = {"rtol": 0, "atol": 0}
FEW_ROWS = [(3, 9, 8300), (4, 700, 67), (5, 1, 64), (24, 77, 131), (25, 77, 131)]


def whole(*shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape).to(dtype)


@pytest.fixture(params=[1, 2, 3], ids="{} threads".format)
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("transposed", list(itertools.product([False, True], repeat=2)), ids=str)
def test_matmul(transposed, threads):
    for m, k, n in [(1, 801, 130), (2, 33, 8200), (7, 385, 17), (13, 5, 49), (523, 70, 97), (65, 1200, 1), *FEW_ROWS]:
        a = whole(k, m).t() if transposed[0] else whole(m, k)
        b = whole(n, k).t() if transposed[1] else whole(k, n)
        assert_matches_eager(torch.addmm, whole(n), a, b, **EXACT)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16, torch.int64], ids=str)
def test_matmul_in_other_dtypes(dtype):
    a, b = whole(3, 9, 21, dtype=dtype), whole(3, 70, 21, dtype=dtype)
    assert_matches_eager(lambda a, b: (a @ b.mT, a[:, :1] @ b.mT), a, b, **EXACT)


@pytest.mark.parametrize("transposed", [False, True])
def test_bfloat16_crosses_every_edge(transposed, threads):
    for m, k, n in [(1, 801, 130), (2, 33, 8200), (7, 385, 17), (13, 5, 49), (271, 801, 201), *FEW_ROWS]:
        for a in whole(m, k, dtype=torch.bfloat16), whole(k, m, dtype=torch.bfloat16).t():
            b = whole(n, k, dtype=torch.bfloat16).t() if transposed else whole(k, n, dtype=torch.bfloat16)
            actual = eager_iree.unwrap(torch.mm(*eager_iree.wrap((a, b))))
            assert torch.equal(actual, (a.float() @ b.float()).bfloat16()), (m, k, n)


def test_an_infinity_stays_in_its_own_row_and_column():
    """Tiles are padded with zeros and with repeats, and neither may meet it."""
    for m, dtype in itertools.product([1, 7, 31], [torch.float32, torch.bfloat16]):
        a, b = whole(m, 131, dtype=dtype).abs() + 1, whole(37, 131, dtype=dtype).abs() + 1
        a[-1, -1] = b[-1, -1] = torch.inf
        assert_matches_eager(lambda a, b: (a @ b.t(), a @ b.t().contiguous()), a, b, **EXACT)


def test_matmul_of_views_with_gaps():
    assert_matches_eager(lambda a, b: a[1::2, 3:43] @ b[::2, 1::3], whole(30, 50), whole(80, 200), **EXACT)


def test_linear_with_a_parameter_is_one_launch():
    layer, x = torch.nn.Linear(20, 7), torch.randn(2, 3, 20)
    expected = layer(x)
    layer, wrapped = eager_iree.wrap((layer, x))
    with torch.no_grad():
        eager_iree.reset_stats()
        result = layer(wrapped)
        assert eager_iree.stats().launches == 1
    torch.testing.assert_close(eager_iree.unwrap(result), expected)
    layer(wrapped).sum().backward()
    torch.testing.assert_close(eager_iree.unwrap(layer.weight.grad), x.sum((0, 1)).expand(7, 20))
    with torch.no_grad(), torch.autocast("cpu"):
        assert layer(wrapped).dtype is torch.bfloat16
