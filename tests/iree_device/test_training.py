"""Backward, layers, mixed precision and the tools, on the device."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional

import eager_iree

from ..conformance.judge import FORMS, judge
from .support import REPEATS, Ops, assert_close, assert_module_matches
from .sweep import DeviceTrial


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))


def test_training_matches_the_cpu(device, fuse):
    def train(model, x):
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(REPEATS):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        return list(model.parameters())

    model, x = mlp(), torch.randn(3, 4)
    assert_close(train(copy.deepcopy(model).to(device), x.to(device)), train(model, x))


def test_backward_has_its_threads_options_and_errors(device):
    class Inverting(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: torch.linalg.pinv(grad))

    x, seen = torch.ones(2, 2, requires_grad=True), []
    with pytest.raises(eager_iree.UnsupportedOpError):
        Inverting.apply(x.to(device)).backward(torch.eye(2, device=device))
    y = x.to(device) * 2
    y.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        y.sum().backward()
    y, gradient = x.to(device) * 2, torch.ones(2, 2, device=device)
    y.register_hook(lambda grad: seen.append(threading.current_thread()))
    thread = threading.Thread(target=y.backward, args=(gradient,))
    thread.start(), thread.join()
    assert seen == [thread] and x.grad.tolist() == [[2, 2], [2, 2]]


def test_attention_is_fused(device):
    x = torch.randn(1, 2, 5, 8)
    with Ops() as ops:
        attend = lambda layer, x: functional.scaled_dot_product_attention(layer(x), x, x, is_causal=True)  # noqa: E731
        functional.scaled_dot_product_attention(*[x.to(device)] * 3)
    assert "_scaled_dot_product_flash_attention_for_cpu" in ops.names
    assert_module_matches(device, nn.Linear(8, 8), x, run=attend)


@pytest.mark.parametrize(
    ("make", "shape", "op"),
    [
        (lambda: nn.LSTM(4, 4, 2, bidirectional=True, batch_first=True), (2, 3, 4), "mkldnn_rnn_layer"),
        (lambda: nn.LSTM(4, 4, bias=False), (3, 2, 4), "mkldnn_rnn_layer"),
        (lambda: nn.GRU(4, 4), (3, 2, 4), "_thnn_fused_gru_cell"),  # A mode is watching.
        (lambda: nn.LSTMCell(4, 4), (2, 4), "_thnn_fused_lstm_cell"),
    ],
)
def test_recurrent_layers(device, make, shape, op):
    assert_module_matches(device, make(), torch.randn(shape))
    with Ops() as ops:
        make().to(device)(torch.zeros(shape, device=device))
    assert op in ops.names


def test_packed_sequences(device):
    def run(layer, x):
        return nn.utils.rnn.pad_packed_sequence(layer(nn.utils.rnn.pack_padded_sequence(x, [3, 2]))[0])[0]

    assert_module_matches(device, nn.LSTM(4, 4), torch.randn(3, 2, 4), run=run)


def test_autocast_and_the_scaler(device):
    model, x = nn.Linear(4, 4).to(device), torch.ones(3, 4, device=device)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("iree", init_scale=2.0**17)
    changed = []
    for _ in range(4):
        before = model.bias.tolist()
        with torch.autocast("iree"):
            y = model(x)
            assert (y.dtype, y.exp().dtype, (x.cpu() @ x.cpu().t()).dtype) == (torch.half, torch.float, torch.float)
            loss = y.sum() / 2
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer), scaler.update()
        changed.append(model.bias.tolist() != before)
    # Three halves of the scale fit in float16 from 2^15 down.
    assert changed == [False, False, True, True] and scaler.get_scale() == 2.0**15
    assert model.bias.grad.tolist() == [1.5] * 4


def test_the_scale_grows_and_shrinks_as_on_the_cpu(device):
    def scales(place):
        scale, streak = torch.tensor(2.0**126, device=place), torch.tensor(0, dtype=torch.int32, device=place)
        for overflowed in (0.0, 0.0, 0.0, 0.0, 0.0, 1.0, 0.0):
            torch._amp_update_scale_(scale, streak, torch.tensor(overflowed, device=place), 2.0, 0.5, 2)
            yield scale.item(), streak.item()

    assert list(scales(device)) == list(scales("cpu"))


def test_lockstep(device, fuse):
    model, x = mlp().to(device), torch.ones(3, 4, device=device)
    for _ in range(REPEATS):
        model(x)
    with eager_iree.lockstep() as report:
        model(x).sum().backward()
    assert report.checked >= 8 and not report.mismatches


def test_the_upstream_lowering(device):
    place = eager_iree.device(eager_iree.EagerModeIREELinalgOnTensorsBackend("cpu", lowering="upstream"))
    assert_module_matches(place, nn.Linear(4, 4), torch.randn(3, 4))


def test_torch_compile(device):
    def run(model, x):
        return model(x) + torch.arange(4, device=x.device) * x.new_tensor([2.0])

    compiled = torch.compile(run, fullgraph=True)
    assert_module_matches(device, mlp(), torch.randn(3, 4), run=lambda m, x: (run if x.is_cpu else compiled)(m, x))
    noisy = torch.compile(lambda x: (x + torch.rand_like(x), x.cpu() * 2), backend="eager_iree")
    torch.manual_seed(1)
    noise, doubled = noisy(torch.ones(4, device=device))
    torch.manual_seed(1)
    assert_close(noise, 1 + torch.rand(4, device=device))
    assert doubled.is_cpu and doubled.tolist() == [2] * 4


@pytest.mark.parametrize(
    ("column", "names"), [("float32", "add cat index_put sort new_full"), ("gradients", "mul gather")]
)
def test_a_slice_of_the_sweep(device, column, names):
    verdicts = judge(names.split(), column, 2, FORMS, trial=DeviceTrial)
    assert {status for status, _ in verdicts.values()} == {"iree"}, verdicts
