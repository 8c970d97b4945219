"""Kernels compile for CUDA on a machine that has no GPU."""

import contextlib
import re
import shutil
import subprocess

import pytest
import torch

import eager_iree
from eager_iree.backends.resolving import resolve
from eager_iree.compiler.build import Build
from eager_iree.core.spec import entry_symbol
from eager_iree.core.target import Gpu, gpu_target
from eager_iree.kernels import table
from eager_iree.runtime.gpu.cuda_info import architecture_for

from .workloads import SMALL_WORKLOADS, minilm


def other_types(put):
    x = put(torch.rand(8, 8, dtype=torch.float64))
    return (x @ x).exp().log().fmod(0.3).round().cumsum(0).half().softmax(0).float().sqrt().to(torch.int8)


@pytest.fixture(scope="module")
def specs():
    """Every kernel that the workloads need, with and without `fuse`. They are the same on any GPU."""
    backend, found = eager_iree.EagerModeIREELinalgOnTensorsBackend("cpu"), {}
    compile_for_cpu = backend.compile

    def record(module):
        found[module.spec] = module.name
        return compile_for_cpu(module)

    backend.compile, device = record, resolve(backend)
    device.capabilities = device.capabilities._replace(kinds=table.kinds(gpu_target("cuda", Gpu())))
    for fuse in False, True:
        for workload in [minilm, *SMALL_WORKLOADS, other_types]:
            with eager_iree.options(strict=True, fuse=fuse), contextlib.suppress(pytest.skip.Exception):
                eager_iree.unwrap(workload(lambda value: eager_iree.wrap(value, backend)))
    return found


@pytest.fixture(scope="module", params=["sm_80", "sm_90"])
def compiled(request, specs):
    """The architecture, and the PTX that holds each kernel's symbol."""
    gpu = Gpu(request.param)
    builds = [Build(spec, gpu_target("cuda", gpu), "test", name) for spec, name in specs.items()]
    return gpu.arch, {b.symbol: re.search(rb"\.version \d[^\0]+", b.module())[0].decode() for b in builds}


def test_every_kernel_of_the_models_compiles(specs, compiled):
    arch, ptx = compiled
    assert {spec.kind for spec in specs} >= {"map", "rows", "columns", "matmul", "attention", "attention_backward"}
    for symbol, text in ptx.items():
        assert f".entry {symbol}(" in text and f".target {arch}" in text
        assert not re.search(r"\.extern \.func|\bsqrt\.approx|\b(atom|red)\.", text)
        assert "%ctaid.x" in text.partition(f".entry {symbol}(")[2].partition(".entry")[0]


def test_products_load_vectors(specs, compiled):
    _, ptx = compiled
    for (symbol, text), spec in zip(ptx.items(), specs, strict=True):
        if spec.kind == "matmul" and spec.bindings[0].dtype == "f32":
            tiled = text.partition(f".entry {entry_symbol(symbol, 1)}(")[2].partition(".entry")[0]
            assert re.search(r"ld\.global\S*\.(v4\.[bf]32|v2\.b64)", tiled)


@pytest.mark.skipif(shutil.which("ptxas") is None, reason="ptxas is not installed")
def test_ptxas_accepts_them_and_spills_nothing_on_sm_90(compiled, tmp_path):
    arch, ptx = compiled
    for text in set(ptx.values()):
        (tmp_path / "kernels.ptx").write_text(text)
        command = ["ptxas", f"-arch={arch}", "--verbose", "kernels.ptx", "-o", "kernels.cubin"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        assert arch != "sm_90" or set(re.findall(r"(\d+) bytes spill", done.stderr)) == {"0"}, done.stderr


def test_a_gpu_gets_the_latest_architecture_that_it_can_run():
    capabilities = [(6, 1), (7, 5), (8, 0), (8, 7), (9, 0), (12, 0)]
    assert [architecture_for(*c) for c in capabilities] == ["sm_60", "sm_75", "sm_80", "sm_86", "sm_90", "sm_90"]
    with pytest.raises(eager_iree.DeviceUnavailableError, match=r"5\.2"):
        architecture_for(5, 2)
