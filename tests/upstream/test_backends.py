"""Backends that get MLIR modules, flags for IREE, and the map of devices."""

import pytest
import torch
from torch import nn

import eager_iree
from eager_iree import EagerModeIREELinalgOnTensorsBackend as Backend
from eager_iree import unwrap, wrap
from tests.support import assert_matches_eager


class Plain(eager_iree.RefBackend):
    """It has only the five methods, so even copies are modules."""

    lowering = "upstream"


def test_a_backend_of_five_methods_trains():
    def train(put):
        torch.manual_seed(0)
        model, x = put((nn.Linear(3, 2), torch.randn(4, 3)))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            model(x).softmax(1)[:, 0].sum().backward()
            optimizer.step()
        return unwrap(list(model.parameters()))

    backend = Plain()
    torch.testing.assert_close(train(lambda x: wrap(x, backend)), train(lambda x: x))


def test_its_views_and_writes_do_not_leak_into_copies():
    def work(x):
        kept = x * 1
        x[1:, ::2] = x[:2, 1::2] * 2
        x[0].uniform_()
        return kept, x.t().contiguous(), x[2].view(torch.int32) + 1

    assert_matches_eager(work, torch.randn(3, 4), device=Plain())


@pytest.mark.parametrize("base", [Backend, eager_iree.RefBackend])
def test_what_it_does_to_the_module_is_what_runs(base):
    from torch_mlir import ir

    class Changing(base):
        lowering = "upstream"

        def compile(self, imported_module):
            assert isinstance(imported_module, ir.Module)
            text = str(imported_module).replace("aten.neg", "aten.abs")
            return super().compile(ir.Module.parse(text, imported_module.context))

    assert wrap(torch.tensor([-1.0, 2.0]), Changing()).neg().tolist() == [1, 2]


def test_a_subclass_may_lower_the_module_and_wrap_the_function():
    from torch_mlir.compiler_utils import run_pipeline_with_repro_report

    calls = []

    class Wrapping(Backend):
        lowering = "upstream"

        def compile(self, imported_module):
            pipelines = "torch-function-to-torch-backend-pipeline,torch-backend-to-linalg-on-tensors-backend-pipeline"
            run_pipeline_with_repro_report(imported_module, f"builtin.module({pipelines})", "an op")
            function = super().compile(imported_module)
            return lambda *arrays: calls.append([x.shape for x in arrays]) or function(*arrays)

    assert_matches_eager(lambda x: x.mul_(3) > 0, torch.randn(2, 3), device=Wrapping())
    assert calls == [[[2, 3], []]] * 2


def test_a_backend_that_reads_operation_is_told_what_to_set():
    class Forgetful(eager_iree.RefBackend):
        def compile(self, imported_module):
            return imported_module.operation

    with pytest.raises(AttributeError, match='lowering = "upstream"'):
        (wrap(torch.ones(2), Forgetful()) + 1).tolist()


def test_the_variable_leaves_a_subclasss_own_compile_alone(monkeypatch):
    class Older(Backend):
        def compile(self, imported_module):
            return super().compile(imported_module)

    monkeypatch.setenv("EAGER_IREE_LOWERING", "upstream")
    assert (Older().lowering, Backend().lowering, Backend(lowering="tuned").lowering) == ("tuned", "upstream", "tuned")


@pytest.mark.parametrize("lowering", ["tuned", "upstream"])
def test_flags_reach_the_compiler_and_the_key(lowering, tmp_path):
    flags = [f"--iree-hal-dump-executable-binaries-to={tmp_path / 'dump'}"]
    backend = Backend("cpu", lowering=lowering, iree_flags=flags)
    for path in (tmp_path / "dump").iterdir():
        path.unlink()
    assert_matches_eager(torch.relu, torch.randn(5), device=backend)
    assert eager_iree.stats().compiles == 1 and list((tmp_path / "dump").iterdir())


def test_a_flag_that_is_global_to_the_compiler_works():
    backend = Backend("cpu", lowering="upstream", iree_flags=["--iree-flow-trace-dispatch-tensors=false"])
    assert_matches_eager(torch.relu, torch.randn(5), device=backend)


@pytest.mark.parametrize("bad", ["--iree-no-such-flag", "--iree-opt-level=O9", "--compile-to=flow", "O2"])
def test_a_bad_flag_is_an_error_that_names_it(bad):
    flags = ["--iree-opt-const-eval=false", bad]
    with eager_iree.options(strict=False):
        with pytest.raises(eager_iree.CompileError, match=f"flag {bad}|holds '{bad}'"):
            Backend("cpu", iree_flags=flags)
        with pytest.raises(eager_iree.CompileError, match=bad):
            eager_iree.compile_module(torch.relu, torch.ones(2), iree_flags=flags)


def test_entries_added_to_the_map_of_devices(monkeypatch):
    monkeypatch.setitem(eager_iree.IREE_DEVICE_MAP, "sync", "local-sync")
    monkeypatch.setitem(eager_iree.IREE_DEVICE_MAP, "amd", "hip")
    assert (wrap(torch.ones(1), "sync") + 1).item() == 2
    with pytest.raises(eager_iree.DeviceUnavailableError, match=r"IREE_DEVICE_MAP\['amd'\] is 'hip'"):
        wrap(torch.ones(1), "amd")
