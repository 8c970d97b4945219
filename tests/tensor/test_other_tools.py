"""Wrapped tensors in the hands of `torch.save`, safetensors, transformers and `torch.compile`."""

import io

import pytest
import torch
from torch import nn

import eager_iree
from eager_iree import unwrap, wrap

from ..support import run_python


class OpaqueBackend(eager_iree.EagerModeIREELinalgOnTensorsBackend):
    """It claims no host memory, as a GPU has none."""

    device = "opaque"


def tied_model():
    model = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 4, bias=False))
    model[1].weight = model[0].weight
    return model


def test_a_checkpoint_loads_without_this_package(tmp_path):
    model = wrap(tied_model())
    optimizer = torch.optim.AdamW(model.parameters())
    with eager_iree.options(fuse=True):
        model(wrap(torch.tensor([0, 3]))).sum().backward()
        optimizer.step()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "own": list(model.parameters())}
        torch.save(state, tmp_path / "state.pt")
    torch.save(model, tmp_path / "module.pt")
    momentum = optimizer.state[model[0].weight]["exp_avg"]
    run_python(f"""
        import sys
        import torch
        sys.modules["eager_iree"] = sys.modules["iree"] = None
        state = torch.load({str(tmp_path / "state.pt")!r})
        module = torch.load({str(tmp_path / "module.pt")!r}, weights_only=False)
        first, second = state["model"].values()
        assert type(first) is torch.Tensor and first.data_ptr() == second.data_ptr()
        assert first.tolist() == module[0].weight.tolist() == {model[0].weight.tolist()}
        assert state["optimizer"]["state"][0]["exp_avg"].tolist() == {momentum.tolist()}
        assert type(state["own"][0]) is torch.nn.Parameter and module[0].weight is module[1].weight
    """)


def test_memory_that_the_host_cannot_address_is_saved():
    model = wrap(tied_model(), OpaqueBackend("cpu"))
    for _ in range(2):
        file = io.BytesIO()
        model[0].weight.data.add_(1)
        torch.save(model.state_dict(), file)
        first, second = torch.load(io.BytesIO(file.getvalue())).values()
        assert first.data_ptr() == second.data_ptr() and first.tolist() == model[0].weight.tolist()


@pytest.mark.parametrize("opaque", [False, True])
def test_save_pretrained(tmp_path, opaque):
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16, n_positions=8)
    model = wrap(transformers.GPT2LMHeadModel(config), OpaqueBackend("cpu") if opaque else None)
    model.lm_head.weight.data.mul_(2)
    model.save_pretrained(tmp_path)
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    torch.testing.assert_close(loaded.state_dict(), unwrap(model.state_dict()), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_torch_compile_leaves_wrapped_tensors_on_iree(backend):
    device = OpaqueBackend("cpu") if backend == "aot_eager" else None
    model, x = nn.Sequential(nn.Linear(3, 3), nn.ReLU()), torch.randn(2, 3)

    def loss(x):
        return (model(x) * 2 + x).sum()

    expected = torch.autograd.grad(loss(x), model[0].weight)
    wrap(model, device)
    torch.compiler.reset()
    actual = torch.autograd.grad(torch.compile(loss, backend=backend)(wrap(x, device)), model[0].weight)
    torch.testing.assert_close(unwrap(actual), expected)
    assert eager_iree.stats().launches >= 5
