import copy
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import eager_iree
from eager_iree import CompileError, TorchMLIRTensor, compile_module, unwrap, wrap
from tests.tools.support import mlp, run_command

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning")


def modules_built():
    counts = eager_iree.stats()
    return counts.compiles + counts.disk_hits


@pytest.mark.parametrize("pipeline", ["linalg", "tosa"])
def test_the_mlp(pipeline):
    model, x = mlp(), torch.randn(32, 784)
    result = compile_module(model, (x,), pipeline=pipeline)(x)
    assert type(result) is torch.Tensor
    assert_close(result, model(x))
    assert (eager_iree.stats().launches, modules_built()) == (1, 1)


@pytest.mark.parametrize("form", ["module", "traced", "scripted"])
def test_dynamic_batches_take_one_compile(form):
    model, x = mlp(), torch.randn(1 if form == "module" else 4, 784)
    given = model if form == "module" else torch.jit.trace(model, x) if form == "traced" else torch.jit.script(model)
    compiled = compile_module(given, [x], dynamic=True)
    for x in (torch.randn(rows, 784) for rows in (1, 7, 32)):
        assert_close(compiled(x), model(x))
    assert modules_built() == 1
    with pytest.raises(RuntimeError, match="783"):
        compiled(torch.randn(2, 783))


def test_wrapped_tensors_stay_on_the_device_and_weights_are_live():
    model, x = mlp(), torch.randn(32, 784)
    on_device, wrapped = wrap((copy.deepcopy(model), x))
    compiled = compile_module(on_device, wrapped)
    for layer in (model[2], on_device[2]):
        layer.bias.data = torch.arange(10.0)
    eager_iree.reset_stats()
    result = compiled(wrapped)
    assert isinstance(result, TorchMLIRTensor) and eager_iree.stats().bytes_to_host == 0
    assert_close(unwrap(result), model(x))
    with eager_iree.enable():
        again = compile_module(model, x)(x)
    assert_close(unwrap(again), unwrap(result))
    assert eager_iree.stats().compiles == 0  # The module is on disk by now.


def test_a_saved_module_runs_outside_python(tmp_path):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 3))
    compile_module(model, torch.tensor([1, 2]), dynamic=True).save(tmp_path / "model.vmfb")
    x = torch.tensor([8, 0, 3])
    np.save(tmp_path / "x.npy", x.numpy())
    options = "--module=model.vmfb --function=main --input=@x.npy --output=@y.npy"
    done = run_command("iree-run-module", *options.split(), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert_close(torch.from_numpy(np.load(tmp_path / "y.npy")), model(x))


def test_a_call_that_the_graph_does_not_cover_compiles_another():
    def function(x, y, *, scale):
        return {"sum": (x + y) * scale if x.shape[0] < 4 else x - y, "note": None}

    compiled = compile_module(function, {"x": torch.ones(2), "y": torch.ones(2), "scale": 2}, dynamic=True)
    for sizes, scale, built in (((3, 3), 2, 1), ((5, 5), 2, 2), ((3, 1), 2, 3), ((3, 3), 3, 4)):
        x, y = map(torch.randn, sizes)
        assert_close(compiled(y=y, x=x, scale=scale), function(x, y, scale=scale))
        assert modules_built() == built


def test_buffers_are_updated_and_dropout_follows_the_seed(tmp_path):
    model, x = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.5)), torch.randn(8, 6)
    twin = copy.deepcopy(model)
    compiled = compile_module(twin, x)
    results = [(torch.manual_seed(1), function(x))[1] for function in (compiled, model)]
    assert_close(*results)
    assert_close(twin.state_dict(), model.state_dict())
    with pytest.raises(eager_iree.EagerIREEError, match="eval"):
        compiled.save(tmp_path / "model.vmfb")


def test_t5_shift_right():
    def shift_right(x):
        out = x.new_zeros(1, 4)
        out[:, 1:] = x[:, :-1].clone()
        out[:, 0] = 0
        return out

    assert compile_module(shift_right, torch.ones(1, 4).long())(torch.tensor([[5, 6, 7, 8]])).tolist() == [[0, 5, 6, 7]]


def test_bad_indices_and_divisors_raise():
    def function(table, index, divisor):
        return table[index], F.embedding(index.abs(), table), torch.div(index, divisor, rounding_mode="trunc")

    table, index, divisor = torch.randn(4, 2), torch.tensor([-1, 2]), torch.tensor([1, 2])
    compiled = compile_module(function, (table, index, divisor))
    with pytest.raises(IndexError):
        compiled(table, torch.tensor([10**9, 0]), divisor)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(table, index, torch.tensor([0, 1]))
    assert_close(compiled(table, index, divisor), function(table, index, divisor))


def test_values_that_the_stock_lowering_gets_wrong():
    def function(x, y, pixels, halves):
        return x.clamp(-1, 1), x.maximum(y), x**y, x.argmax(), pixels / 255, pixels.sum(), halves.sum(), pixels.t() > 9

    x, y = torch.tensor([-2, 0, math.nan, -3, -2]), torch.tensor([2, 0, 1, 3, 0.5])
    inputs = x, y, torch.tensor([[200, 3], [255, 128]], dtype=torch.uint8), torch.ones(5000, dtype=torch.float16)
    results, expected = compile_module(function, inputs)(*inputs), function(*inputs)
    assert_close(results, expected, equal_nan=True)
    assert results[-1].stride() == expected[-1].stride()


@pytest.mark.parametrize(
    ("pipeline", "function", "name"),
    [("linalg", torch.lgamma, "aten.lgamma"), ("tosa", lambda x: x.kthvalue(2)[0], "aten.kthvalue")],
)
def test_an_op_that_cannot_be_lowered_is_named(pipeline, function, name):
    with pytest.raises(CompileError, match=f"at {name}") as raised:
        compile_module(lambda x: function(x + 1) * 2, torch.ones(3), pipeline=pipeline)
    assert raised.value.stage and raised.value.reproducer


def test_bad_arguments():
    with pytest.raises(ValueError, match="pipeline"):
        compile_module(torch.relu, torch.ones(1), pipeline="stablehlo")
    with pytest.raises(eager_iree.EagerIREEError, match="not an IREE backend"):
        compile_module(torch.relu, torch.ones(1), device=eager_iree.RefBackend())
    with pytest.raises(CompileError, match="cannot be traced"):
        compile_module(lambda x: x if x.sum() > 0 else -x, torch.ones(2))


def test_minilm_with_dynamic_batch_and_length(minilm):
    model, tokenize = minilm
    compiled = compile_module(model, tokenize(["One.", "And a second."]), dynamic=True)
    for text in (["A single sentence, alone in its batch."], ["Three", "sentences of", "very different lengths here"]):
        batch = tokenize(text)
        assert_close(compiled(**batch).last_hidden_state, model(**batch).last_hidden_state, rtol=1e-4, atol=1e-5)
    assert modules_built() == 1


def test_a_small_deberta():
    from transformers import DebertaV2Config, DebertaV2Model

    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    relative = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}
    model = DebertaV2Model(DebertaV2Config(**sizes, **relative, intermediate_size=48, initializer_range=0.2)).eval()
    inputs = torch.randint(0, 50, (2, 12)), (torch.arange(12) < torch.tensor([[12], [7]])).long()
    assert_close(compile_module(model, inputs)(*inputs).last_hidden_state, model(*inputs).last_hidden_state)


def test_a_traced_convolutional_net_with_a_constant():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.MaxPool2d(2))

        def forward(self, x):
            return self.layers(x).view(x.size(0), -1) * torch.tensor([1.0, 2.0] * 4)

    model, x = Net().eval(), torch.randn(3, 1, 6, 6)
    compiled = compile_module(torch.jit.trace(model, x[:2]), x[:2], dynamic=True)
    with torch.no_grad():
        model.layers[0].weight.mul_(2)
    assert_close(compiled(x), model(x))
    assert modules_built() == 1


def test_a_target_that_this_machine_lacks(tmp_path):
    compiled = compile_module(nn.Linear(4, 4), torch.ones(2, 4), target="cuda:sm_80")
    compiled.save(tmp_path / "cuda.vmfb")
    assert b".target sm_80" in (tmp_path / "cuda.vmfb").read_bytes()
    with pytest.raises(eager_iree.DeviceUnavailableError, match="can only be saved"):
        compiled(torch.ones(2, 4))
    arm = compile_module(torch.relu, torch.ones(2), iree_flags=["--iree-llvmcpu-target-triple=aarch64-linux-gnu"])
    arm.save(tmp_path / "arm.vmfb")
    assert b"arm_64" in (tmp_path / "arm.vmfb").read_bytes()
    with pytest.raises(eager_iree.CompileError):
        arm(torch.ones(2))
    with pytest.raises(ValueError, match="'tpu'"):
        compile_module(torch.relu, torch.ones(2), target="tpu")


def test_an_input_is_never_overwritten():
    x, row = eager_iree.wrap((torch.zeros(3, 4), torch.ones(4)))
    assert compile_module(lambda x, row: x.select_scatter(row, 0, 1), (x, row))(x, row).sum() == 4 and not x.any()
