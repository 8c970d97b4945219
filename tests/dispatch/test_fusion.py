"""What `fuse` joins. That it changes no result is checked wherever a test takes the `fuse` fixture."""

import pytest
import torch
import torch.nn.functional as F

import eager_iree
from eager_iree.bench.cases import STANDARD
from tests.support import assert_matches_eager


@pytest.fixture(autouse=True)
def _fused():
    with eager_iree.options(fuse=True):
        yield


def launches(function, *args):
    eager_iree.reset_stats()
    assert_matches_eager(function, *args, rtol=1e-5, atol=1e-5)
    return eager_iree.stats().launches


@pytest.mark.parametrize("case", [case for case in STANDARD if case.group == "chain"], ids=lambda case: case.name)
def test_a_chain_is_one_launch(case):
    assert launches(case.run, *case.make()) == 1


def test_a_product_takes_its_tail():
    def run(x, weight, bias, residual):
        return F.gelu(F.linear(x, weight, bias)) + residual

    assert launches(run, torch.randn(2, 5, 8), torch.randn(20, 8), torch.randn(20), torch.randn(2, 5, 20)) == 1


def test_a_convolution_takes_batch_norm_and_relu():
    def run(x, weight, mean, variance):
        return F.batch_norm(F.conv2d(x, weight), mean, variance).relu_()

    assert launches(run, torch.randn(2, 4, 9, 9), torch.randn(6, 4, 3, 3), torch.randn(6), torch.rand(6) + 1) == 1


def test_a_value_that_is_kept_is_stored_too():
    def run(x):
        kept = x * 2
        return kept, (kept + 1).sum(1)

    assert launches(run, torch.randn(5, 40)) == 1


def test_a_value_that_nobody_wants_is_never_computed():
    x = eager_iree.wrap(torch.randn(5))
    eager_iree.reset_stats()
    (x * 2).exp()
    assert eager_iree.stats().launches == 0


def test_each_step_is_rounded_to_its_dtype():
    assert_matches_eager(lambda x: (x + 256) - 256, torch.rand(50).bfloat16(), rtol=0, atol=0)


def test_layers_and_shapes_share_kernels():
    backend = eager_iree.EagerModeIREELinalgOnTensorsBackend("cpu")
    eager_iree.reset_stats()
    for rows, width in [(3, 8), (50, 33), (7, 100)]:
        x, weight = eager_iree.wrap((torch.randn(rows, width), torch.randn(width, width)), backend)
        for _ in range(4):
            x = (x @ weight).tanh() + x
        eager_iree.synchronize()
    stats = eager_iree.stats()
    assert (stats.launches, stats.compiles + stats.disk_hits) == (12, 1)


def test_a_long_run_over_many_storages():
    assert_matches_eager(lambda *parts: sum(parts) * sum(parts[::-1]), *torch.randint(9, (90, 7)).clone().unbind())


def test_a_fused_kernel_that_fails_to_compile_runs_op_by_op():
    class OneOpAtATime(eager_iree.EagerModeIREELinalgOnTensorsBackend):
        def compile(self, imported_module):
            if {"exp", "sqrt"} <= {node.op for node in imported_module.spec.nodes}:
                raise eager_iree.CompileError("too long")
            return super().compile(imported_module)

    assert_matches_eager(lambda x: x.mul_(2).exp().sqrt(), torch.randn(9), device=OneOpAtATime("cpu"))
    stats = eager_iree.stats()
    assert (stats.launches, stats.fallbacks) == (3, {})
