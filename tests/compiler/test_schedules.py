"""The table of schedules, and what every kernel may count on."""

import re
import sys
from typing import get_args

import pytest
import torch

import eager_iree
from eager_iree.compiler.build import Build
from eager_iree.core.elements import ELEMENTS
from eager_iree.core.spec import Access, Binding, Kind, Node, Spec, Store
from eager_iree.core.target import Gpu, cpu_target, gpu_target
from eager_iree.kernels import table
from eager_iree.kernels.cpu import matmul
from eager_iree.kernels.gpu.module import with_strict_floats
from eager_iree.kernels.rewrite import RewriteError
from tests.support import assert_matches_eager, run_python

CUDA = gpu_target("cuda", Gpu("sm_80"))


def spec_of(kind, ranks, *nodes):
    """A kernel that loads two operands, and stores the last of `nodes`."""
    loads = tuple(Node("load", "f32", (), (i, i)) for i in range(2))
    bindings = tuple(Binding("f32", written) for written in (False, False, True))
    return Spec(kind, ranks, bindings, (Access("unit", False),) * 3, loads + nodes, (Store(2, len(nodes) + 1, 2),))


def test_the_cpu_runs_every_kind_and_a_gpu_refuses_its_own():
    assert table.kinds(cpu_target()) == set(get_args(Kind))
    assert table.kinds(CUDA) == set(get_args(Kind)) - {"windows", "stencil", "quantized", "routine"}
    assert table.kinds(None) == table.kinds(CUDA) - {"attention", "attention_backward"}
    with pytest.raises(eager_iree.CompileError, match="cuda has no stencil kernel"):
        table.check(spec_of("stencil", (1, 3, 4)), CUDA)


def test_tiles_follow_the_tuning():
    spec = spec_of("matmul", (2, 1, 1, 1), Node("matmul", "f32", (0, 1)))
    for panel in 64, 128:
        (grid,) = matmul.CpuMatmul(tuning=matmul.Tuning(panel=panel)).grid(
            spec, [1, 1, 600, 1024, 512], cpu_target(), 2
        )
        assert (grid.words[-3:], grid.groups) == ((1, 600, panel), 1024 // panel)


def test_the_element_table_agrees_with_pytorch():
    for element in ELEMENTS.values():
        dtype = getattr(torch, element.torch_name)
        assert element.size == dtype.itemsize == int(element.on_cpu[1:]) // 8 == int(element.on_gpu[1:]) // 8
        assert torch.ops.prim.dtype(torch.empty(0, dtype=dtype)) == element.code


def test_a_rewrite_that_misses_raises():
    assert "{no_contraction}" in with_strict_floats("%2 = spirv.FAdd %0#1, %1 : f32", Gpu())
    with pytest.raises(RewriteError):
        with_strict_floats('%2 = "spirv.FAdd"(%0, %1) : (f32, f32) -> f32', Gpu())
    with pytest.raises(RewriteError):
        with_strict_floats("%2 = spirv.FAdd %0, %1 : f32", Gpu(special_floats=(32,)))


def test_cuda_rounds_a_product_before_it_adds():
    spec = spec_of("map", (4, 0), Node("mul", "f32", (0, 1)), Node("sub", "f32", (2, 0)))
    ptx = re.search(rb"\.version \d[^\0]+", Build(spec, CUDA, "test", "a test").module())[0].decode()
    # The assembler may contract only instructions that name no rounding.
    assert re.findall(r"\b(?:mul|add|sub|fma)[.a-z]*\.f32", ptx) == ["mul.rn.f32", "sub.rn.f32"]


def test_kernels_run_on_threads_with_small_stacks():
    script = """
        import threading, torch, eager_iree
        from torch.nn.functional import scaled_dot_product_attention
        def run(a, heads):
            return a @ a, a.double() @ a.double().t(), a.t().contiguous(), scaled_dot_product_attention(*[heads] * 3)
        def work():
            for _ in range(10):
                results.append(eager_iree.unwrap(run(*wrapped)))
        plain = torch.randint(-3, 4, (300, 300)).float(), torch.randn(1, 2, 100, 64)
        wrapped = eager_iree.wrap(plain)
        eager_iree.unwrap(run(*wrapped))
        threading.stack_size(64 << 10)
        for cores in 1, 3:
            torch.set_num_threads(cores)
            results, threads = [], [threading.Thread(target=work) for _ in range(3)]
            [thread.start() for thread in threads]
            [thread.join() for thread in threads]
            torch.testing.assert_close(results, [run(*plain)] * 30)
        assert not eager_iree.stats().fallbacks
    """
    run_python(script)


@pytest.mark.skipif(sys.platform != "linux", reason="it asks glibc where the stack is")
def test_the_first_launches_take_little_stack():
    """A large frame can step over the guard page without a crash, so this looks at how deep a new stack is dirty."""
    script = """
        import ctypes, threading, torch, eager_iree
        def work():
            torch.set_num_threads(2)
            x = eager_iree.wrap(torch.ones(300, 300))
            eager_iree.unwrap(x @ x)
            libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
            start, size = ctypes.c_void_p(), ctypes.c_size_t()
            libc.pthread_getattr_np(ctypes.c_void_p(threading.get_ident()), attributes)
            libc.pthread_attr_getstack(attributes, ctypes.byref(start), ctypes.byref(size))
            print(len(ctypes.string_at(start.value, size.value).lstrip(bytes(1))))
        threading.stack_size(1 << 20)
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    """
    assert 0 < int(run_python(script).stdout) < 80 << 10


def test_many_transposed_operands_share_the_scratch():
    with eager_iree.options(fuse=True):
        x = torch.randint(9, (40, 70, 20))
        assert_matches_eager(lambda x: sum((x[i].t() for i in range(40)), x[0].t().contiguous()), x)
