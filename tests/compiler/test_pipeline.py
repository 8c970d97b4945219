"""The way from a spec to a kernel, and what a failure on it leaves behind."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

import eager_iree
from eager_iree.backends.resolving import resolve
from eager_iree.compiler.build import Build
from eager_iree.core.target import cpu_target
from tests.support import run_python


class Recording(eager_iree.EagerModeIREELinalgOnTensorsBackend):
    def compile(self, imported_module):
        self.text = str(imported_module)
        return super().compile(imported_module)


class Unlowerable(eager_iree.EagerModeIREELinalgOnTensorsBackend):
    """Asks torch-mlir for an op that it has no lowering for, in place of sqrt."""

    def compile(self, imported_module):
        spec = imported_module.spec
        nodes = tuple(node._replace(op="erfinv") if node.op == "sqrt" else node for node in spec.nodes)
        imported_module.spec = spec._replace(nodes=nodes)
        return super().compile(imported_module)


def test_a_kernel_is_imported_as_aten_ops_on_dynamic_shapes():
    backend = Recording("cpu")
    eager_iree.wrap(torch.randn(3, 5), backend).softmax(1).tolist()
    assert all(text in backend.text for text in ("torch.aten.amax", "torch.aten.exp", "!torch.vtensor<[?,?],f32>"))


def test_a_failed_compile_names_the_op_and_stage_and_reproduces():
    x = eager_iree.wrap(torch.rand(4), Unlowerable("cpu"))
    with pytest.raises(eager_iree.CompileError, match=r"aten\.sqrt.*linalg lowering") as caught:
        x.sqrt().tolist()
    directory = Path(caught.value.reproducer)
    assert "torch.aten.erfinv" in (directory / "input.mlir").read_text()
    again = subprocess.run(
        ["sh", directory / "reproduce.sh"], env=os.environ | {"PATH": os.defpath}, capture_output=True
    )
    assert again.returncode != 0
    assert b"failed to legalize" in again.stderr


def test_outside_strict_mode_a_failed_compile_is_a_counted_fallback(fuse):
    x = torch.rand(4)
    eager_iree.reset_stats()
    with eager_iree.options(strict=False), pytest.warns(eager_iree.FallbackWarning, match="linalg lowering"):
        result = eager_iree.unwrap((eager_iree.wrap(x, Unlowerable("cpu")) + 1).sqrt() * 2)
    torch.testing.assert_close(result, (x + 1).sqrt() * 2)
    assert eager_iree.stats().fallbacks == {"aten.sqrt.default": 1}


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the host's own target is the narrower")
def test_kernels_for_avx2():
    script = """
        import torch, eager_iree
        from torch.nn.functional import scaled_dot_product_attention
        from tests.support import assert_matches_eager
        def run(a, b):
            image = a.view(1, 10, 7, 130)
            convolved = torch.conv2d(image, image[..., :3, :3].expand(4, -1, -1, -1))
            products = a @ b.t(), a[:1] @ b.t(), a[:9] @ b.t(), a.t() @ a, convolved
            heads = (image / 8)[..., :24].transpose(1, 2)
            products += tuple(scaled_dot_product_attention(heads[:, :, :n], heads, heads) for n in (1, 10))
            return products, a.t().contiguous(), a.sum(0), a.argmax(1), a.bfloat16() > 0
        with eager_iree.options(strict=True):
            assert_matches_eager(run, torch.randint(-3, 4, (70, 130)).float(), torch.randint(-3, 4, (45, 130)).float())
    """
    run_python(script, env={"EAGER_IREE_CPU_TARGET": "haswell"})


@pytest.mark.parametrize(
    ("triple", "cpu", "machine"), [("x86_64", "skylake-avx512", 62), ("aarch64", "neoverse-n1", 183)]
)
def test_kernels_compile_for_other_processors(triple, cpu, machine):
    backend = eager_iree.EagerModeIREELinalgOnTensorsBackend("cpu")
    x = eager_iree.wrap(torch.ones(1, 2, 5, 8), backend)
    eager_iree.unwrap(torch.nn.functional.scaled_dot_product_attention(x, x * 2, x.sum(1, keepdim=True).expand_as(x)))
    assert "attention" in {spec.kind for spec in resolve(backend).kernels}
    target = cpu_target(cpu)
    target = target._replace(flags=(*target.flags, f"--iree-llvmcpu-target-triple={triple}-unknown-unknown-eabi-elf"))
    for build in [Build(spec, target, "test", "a test") for spec in resolve(backend).kernels]:
        assert build.module().partition(b"\x7fELF")[2][14] == machine
