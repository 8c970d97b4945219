import itertools
import math

import pytest
import torch
from torch import linalg

import eager_iree
from eager_iree import stats, unwrap, wrap
from tests.support import assert_as_accurate, assert_matches_eager, with_gradients

WIDE = {"rtol": 1e-9, "atol": 1e-9}


def conditioned(size, condition, positive=False):
    u, v = (linalg.qr(torch.randn(size, size, dtype=torch.float64)).Q for _ in range(2))
    values = torch.logspace(0, -math.log10(condition), size, dtype=torch.float64)
    return ((u * values) @ (u if positive else v).T).float()


@pytest.mark.parametrize(("size", "condition"), [(60, 1e3), (300, 1e6), (1000, 10), (1000, 1e6)])
def test_large_and_ill_conditioned_matrices(size, condition):
    def general(a, b):
        q, r = linalg.qr(a)
        p, lower, upper = linalg.lu(a)
        products = (x.double() @ y.double() for x, y in ((q, r), (q.T, q), (p @ lower, upper)))
        return linalg.solve(a, b), linalg.inv(a), linalg.matrix_exp(a * 4), *(x.to(a.dtype) for x in products)

    def positive(a, b):
        return linalg.cholesky(a)

    def triangular(t, b):
        return torch.cholesky_solve(b, t), torch.cholesky_inverse(t), linalg.solve_triangular(t, b, upper=False)

    b, covariance = torch.randn(size, 7), conditioned(size, condition, positive=True)
    assert_as_accurate(general, conditioned(size, condition), b)
    assert_as_accurate(positive, covariance, b)
    assert_as_accurate(triangular, linalg.cholesky(covariance), b)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("shape", [(2, 3, 5, 5), (2, 70, 70), (90, 67), (9, 75)], ids=str)
def test_factors_pivots_and_signs_are_eagers(form, shape, dtype):
    def factor(a):
        square = a @ a.mH + torch.eye(a.shape[-2])
        return linalg.lu_factor_ex(a), linalg.lu(a), linalg.qr(a, "complete"), linalg.cholesky_ex(square, upper=True)

    assert_matches_eager(factor, torch.randn(shape, dtype=dtype), device=form, **WIDE)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_every_side_and_triangle_across_blocks(form, dtype):
    def solve(a, b):
        factors, reflections, found = linalg.lu_factor(a), torch.geqrf(a), []
        for left, flag in itertools.product((True, False), repeat=2):
            side = b if left else b.mT
            found += [linalg.lu_solve(*factors, side, left=left, adjoint=flag).resolve_conj()]
            found += [linalg.solve_triangular(a, side, upper=flag, left=left, unitriangular=left).resolve_conj()]
            found += [torch.ormqr(*reflections, side[0], left, flag)]
        return found, linalg.slogdet(a), linalg.det(a.mT)

    a = torch.randn(70, 70, dtype=dtype) / 8 + torch.eye(70)
    assert_matches_eager(solve, a, torch.randn(2, 70, 35, dtype=dtype), device=form, **WIDE)


def test_the_other_triangle_is_never_read(form):
    def solve(t, b):
        return linalg.cholesky(t), linalg.solve_triangular(t, b, upper=False), torch.cholesky_inverse(t)

    t = conditioned(70, 10, positive=True).double().masked_fill(torch.ones(70, 70).triu(1) > 0, math.nan)
    assert_matches_eager(solve, t, torch.randn(70, 2).double(), device=form, **WIDE)


def test_gradients(fuse):
    def loss(a, b):
        factor = linalg.cholesky(a @ a.mT + torch.eye(4))
        terms = linalg.solve(a, b), factor, linalg.inv(a), linalg.slogdet(a)[1], linalg.qr(a).Q, linalg.matrix_exp(a)
        return sum(term.square().sum() for term in terms)

    assert_matches_eager(with_gradients(loss), torch.randn(3, 4, 4).double(), torch.randn(3, 4, 2).double(), **WIDE)


@pytest.mark.parametrize("size", [4, 70])
def test_info_names_the_first_failure_of_each_matrix(form, size):
    a = conditioned(size, 10, positive=True).repeat(4, 1, 1)
    a[1, :, 2], a[2, -1, -1], a[3, :, -2:] = 0, -1, 0
    for function in (linalg.cholesky_ex, linalg.lu_factor_ex, linalg.inv_ex):
        expected = function(a).info
        assert expected.any() and unwrap(function(wrap(a, form)).info).tolist() == expected.tolist()
    assert_matches_eager(lambda a: (linalg.slogdet(a)[0], linalg.cholesky_ex(a[1]).L), a, device=form)


@pytest.mark.parametrize(
    "function",
    [
        linalg.inv,
        linalg.cholesky,
        linalg.lu_factor,
        lambda a: linalg.solve(a, a),
        lambda a: linalg.inv_ex(a, check_errors=True),
        lambda a: linalg.cholesky_ex(a, check_errors=True),
        lambda a: torch.cholesky_inverse(a * 0),
        lambda a: linalg.lu_solve(a, a[..., 0].int() * 3, a),
        lambda a: torch.lu_unpack(a, a[..., 0].int() * 3),
    ],
)
def test_errors_are_eagers(fuse, function):
    a = torch.stack([torch.eye(2), torch.tensor([[1.0, 2.0], [2.0, 4.0]])])
    with pytest.raises(RuntimeError) as eager:
        function(a)
    with pytest.raises(eager.type) as ours:
        function(wrap(a))
    assert str(ours.value) == str(eager.value) and not stats().fallbacks


def test_huge_tiny_and_unknown_elements(form):
    a = torch.randn(9, 9)
    for scale in (1e30, 1e-30):
        assert_matches_eager(lambda a, scale=scale: linalg.qr(a * scale).R / scale, a, device=form)
    a[0, 0] = -0.0
    assert_matches_eager(linalg.qr, a, device=form)
    a[3, 2] = math.nan
    assert unwrap(linalg.det(wrap(a, form))).isnan() and unwrap(linalg.matrix_exp(wrap(a, form))).isnan().all()


def test_each_matrix_of_a_batch_takes_its_own_squarings():
    a = torch.randn(4, 6, 6).double() * torch.tensor([0, 1e-3, 1, 30]).view(4, 1, 1)
    assert_matches_eager(linalg.matrix_exp, a - a.mT, rtol=0, atol=1e-12)


def test_a_batch_takes_the_launches_of_one_matrix(form):
    def launches(count):
        eager_iree.reset_stats()
        unwrap(linalg.inv(wrap(torch.randn(count, 4, 4), form)))
        return stats().launches

    assert launches(300) == launches(2)
