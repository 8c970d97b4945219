"""Tests that need the CUDA stand-in, which counts what kernels do. `test_stand_ins.py` starts their process."""

import gc

import pytest
import torch
import torch.nn.functional as F

import eager_iree
from eager_iree import unwrap, wrap
from eager_iree.backends.drivers import open_driver
from tests import stand_ins
from tests.conformance.judge import judge
from tests.semantics.runner import CASES, check_case
from tests.support import assert_matches_eager, with_gradients

from . import training
from .test_kernels import EXACT, whole_numbers

COUNTS = stand_ins.CudaCounts.live()
_SECTOR_BYTES = 32


@pytest.fixture(autouse=True)
def _no_call_lacks_a_context():
    yield
    assert COUNTS.misuses == 0


def counted(function, *args, **tolerances):
    """What the device does for a call, which must match eager."""
    eager_iree.synchronize()
    COUNTS.workgroups = COUNTS.steps = COUNTS.depth = COUNTS.sectors = COUNTS.shared_bytes = 0
    assert_matches_eager(function, *args, device="cuda", **tolerances)
    return stand_ins.CudaCounts.from_buffer_copy(COUNTS)


def test_a_driver_without_the_developers_link_is_found():
    assert [path.name for path in stand_ins.build("cuda").iterdir()] == ["libcuda.so.1"]
    assert_matches_eager(torch.neg, torch.ones(3), device="cuda:1")


@pytest.mark.parametrize("name", CASES)
def test_semantic_case_agrees_with_eager(name):
    check_case(CASES[name], "cuda")


def test_a_slice_of_the_sweep():
    names = "addmm argmax cumsum div.trunc_rounding gather index_add log_softmax sqrt tril".split()
    names += ["fft.rfft", "linalg.solve"]
    verdicts = judge(names, "float32", 2, (), "cuda")
    assert {status for status, _ in verdicts.values()} == {"iree"}, verdicts


def test_a_fused_sum_of_more_tensors_than_a_kernel_binds():
    with eager_iree.options(fuse=True):
        assert_matches_eager(lambda *xs: (sum(xs), xs[0].sinh()), *map(whole_numbers, [5] * 18), device="cuda")
    assert eager_iree.stats().launches <= 3


def test_a_launch_asks_only_for_its_own_shared_memory():
    def together(x):
        return x.sum(1), x.amax(1), x @ x

    x = whole_numbers(40, 40)
    assert 8 << 10 < counted(together, x).shared_bytes <= 16 << 10
    assert counted(lambda x: x.sum(1), x).shared_bytes == 128 * 8


def test_a_compiled_module_s_memory_is_freed():
    x = wrap(torch.ones(1000), "cuda")
    compiled, in_use = eager_iree.compile_module(torch.neg, torch.ones(1000), device="cuda"), []
    for _ in range(3):
        assert unwrap(compiled(x)).eq(-1).all()
        in_use.append(COUNTS.bytes_in_use)
    del compiled
    gc.collect()
    eager_iree.synchronize()
    assert in_use[1] == in_use[2] >= COUNTS.bytes_in_use


@pytest.mark.parametrize(
    "function",
    [lambda x, _: x.cumsum(0), lambda x, index: x[:9].index_add(0, index, x), lambda x, _: x.sort(stable=True)],
    ids=["scan", "scatter", "sort"],
)
def test_long_rows_are_shared_among_workgroups(function):
    """Given enough cores, a row eight times as long takes far less than eight times the time."""
    short, long = (counted(function, whole_numbers(n), torch.randint(9, (n,)), **EXACT) for n in (1 << 12, 1 << 15))
    assert long.depth < 3 * short.depth


@pytest.mark.parametrize("function", [F.linear, torch.mm])
def test_a_matrix_vector_product_reads_whole_sectors(function):
    vector, matrix = whole_numbers(1, 512), whole_numbers(512, 512)
    # Each warp also reads the vector and its launch's scalars.
    assert counted(function, vector, matrix, **EXACT).sectors < 3 * matrix.nbytes // _SECTOR_BYTES


def test_a_small_and_deep_product_is_split():
    shallow, deep = (counted(torch.mm, whole_numbers(32, k), whole_numbers(k, 32), **EXACT) for k in (512, 8192))
    assert deep.depth < 2 * shallow.depth


def test_attention_s_memory_is_linear_in_the_length():
    attend, pool = with_gradients(F.scaled_dot_product_attention), open_driver("cuda").pool
    operands = [torch.randn(1, 1, 300, 8) for _ in range(3)]
    before = pool.peak = pool.used
    assert_matches_eager(attend, *operands, device="cuda")
    # The scores alone would be 37 times an operand.
    assert pool.peak - before < 12 * operands[0].nbytes


@pytest.mark.skipif(eager_iree.native.load() is None, reason="the device needs the native core")
@pytest.mark.parametrize("check", [found for name, found in vars(training).items() if name.startswith("check_")])
def test_the_iree_device(check):
    check("cuda")
