"""The upstream lowering on GPUs."""

import torch

import eager_iree
from eager_iree import unwrap, wrap
from eager_iree.backends.resolving import resolve
from eager_iree.compiler.build import Build
from eager_iree.core.source import AtenSource
from eager_iree.core.target import Gpu, gpu_target
from tests.support import assert_matches_eager
from tests.tools.support import run_command

from .workloads import minilm


def upstream(device):
    return eager_iree.EagerModeIREELinalgOnTensorsBackend(device, lowering="upstream")


def test_minilm(gpu):
    backend = upstream(gpu)
    torch.testing.assert_close(unwrap(minilm(lambda x: wrap(x, backend))), minilm(lambda x: x), rtol=1e-4, atol=1e-4)


def test_masks_numbers_and_writes(gpu):
    def work(x):
        x[1:].mul_(0.5)
        return x > 0, x.masked_fill(x > 0, 2.0), x.argmax(1)

    assert_matches_eager(work, torch.randn(3, 7), device=upstream(gpu))


def test_a_reproducer_runs_on_the_gpu(gpu):
    with eager_iree.lockstep() as report:
        wrap(torch.tensor([float("nan"), 0.5]), upstream(gpu)).clamp(0, 1)
    (mismatch,) = report.mismatches
    done = run_command("sh", f"{mismatch.reproducer}/reproduce.sh")
    assert "does not match" in done.stdout, done.stderr


def test_modules_compile_for_cuda():
    backend = upstream("cpu")
    x = wrap(torch.randn(4, 8), backend)
    torch.nn.functional.gelu(x @ x.t() * 0.5).softmax(1).tolist()
    sources = [source for source in resolve(backend).kernels if isinstance(source, AtenSource)]
    builds = [Build(source, gpu_target("cuda", Gpu("sm_80")), "test", "an op") for source in sources]
    assert len(builds) == 4 and all(b".target sm_80" in build.module() for build in builds)
