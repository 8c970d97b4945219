"""Tensors on the device: making, moving, viewing and saving them."""

import copy
import io
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import eager_iree
from eager_iree.accelerator import kernels
from tests.backends.numpy_backend import NumpyBackend

from .support import REPEATS, assert_close, assert_on

FACTORIES = [
    lambda d: torch.zeros(3, device=d),
    lambda d: torch.full((2, 3), 1.5, device=d),
    lambda d: torch.arange(5, device=d),
    lambda d: torch.eye(3, device=d),
    lambda d: torch.tensor([[1, 2], [3, 4]], device=d),
    lambda d: torch.as_tensor(2.5, device=d),
    lambda d: torch.ones_like(torch.empty(2, 3), device=d),
    lambda d: torch.empty(2).new_zeros(3, device=d),
    lambda d: torch.empty(0, 2, device=d),
    lambda d: torch.arange(6.0).view(2, 3).t().to(d),
    lambda d: torch.arange(6.0)[::2].to(d, torch.int64),
    lambda d: torch.ones(3, device=d).copy_(torch.tensor(2.0)),
    lambda d: torch.add(torch.ones(3, device=d), 2, out=torch.empty(0, device=d)),
    lambda d: torch.ones(2, device=d).resize_(2, 3)[0, :2],
]


@pytest.mark.parametrize("make", FACTORIES)
def test_factories_and_uploads(device, other, make):
    for place in (device, other) * REPEATS:
        made = make(place)
        assert_on(place, made)
        assert_close(made, make("cpu"), check_stride=True)


def test_each_backend_has_an_index(device, other):
    assert device == torch.device("iree:0") == eager_iree.device("cpu") == eager_iree.device("iree")
    assert other.index > 0 and eager_iree.device(other) == other
    for _ in range(REPEATS):
        assert torch.ones(1, device="iree").device == device
        with torch.iree.device(other):
            assert torch.ones(1, device="iree").device == torch.ones(1).iree().device == other
    for use in (lambda: torch.ones(1, device="iree:100"), lambda: torch.ones(1).to("iree:100")):
        with pytest.raises(RuntimeError, match="no device iree:100"):
            use()
    with pytest.raises(eager_iree.DeviceUnavailableError):
        eager_iree.device("tpu")


def test_a_backend_of_five_methods(device):
    place = eager_iree.device(NumpyBackend())
    x = torch.arange(4.0, device=place, requires_grad=True)
    (x * x).sum().backward()
    assert x.grad.device == place and x.grad.to(device).tolist() == [0, 2, 4, 6]


def test_copies_share_nothing(device, other):
    for _ in range(REPEATS):
        plain = torch.arange(3.0)
        first = plain.to(device)
        second, back = first.to(other), first.cpu()
        assert first.to(device) is first and first.to("iree") is first and type(back) is torch.Tensor
        plain.zero_(), first.add_(1)
        assert (first.tolist(), second.tolist(), back.tolist()) == ([1, 2, 3], [0, 1, 2], [0, 1, 2])
        assert plain.copy_(first).tolist() == second.copy_(first).tolist() == [1, 2, 3]
    assert eager_iree.unwrap(eager_iree.wrap(first)).tolist() == eager_iree.wrap(plain).to(device).tolist()


def test_mixed_devices_are_an_error(device, other):
    x = torch.ones(3, device=device)
    for _ in range(REPEATS):
        assert (x + torch.tensor(2.0)).tolist() == [3, 3, 3] and x[torch.tensor([0])].device == device
        eager_iree.wrap(torch.ones(3)) + torch.ones(3)
        for stranger in (torch.ones(3), torch.ones(3, device=other), eager_iree.wrap(torch.ones(3))):
            for use in (torch.add, lambda a, b: torch.cat([b, a]), torch.Tensor.mul_):
                with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
                    use(x, stranger)
        with pytest.raises(RuntimeError, match="same device"):
            torch.tensor(1.0).add_(x[0])
    with pytest.raises(TypeError, match=r"Use Tensor\.cpu"):
        x.numpy()


def test_repeated_calls_stay_in_the_core(device):
    def work():
        x = torch.ones(8).to(device) + torch.zeros(8, device=device)
        return (x.view(2, 4).t() * 2).sum().item(), x.cpu()

    for _ in range(REPEATS):
        work()
    with mock.patch.object(kernels, "signature_of", side_effect=AssertionError):
        assert work()[0] == 16


def test_a_module_keeps_its_parameters(device):
    model = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 4, bias=False))
    weight = model[1].weight = model[0].weight
    for place in (device, torch.device("cpu"), device):
        model.to(place)
        assert model[0].weight is model[1].weight is weight and weight.device == place
    assert type(weight) is nn.Parameter and model.double()[1].weight.dtype is torch.float64


def through_a_file(value, save_options=None, **options):
    file = io.BytesIO()
    torch.save(value, file, **save_options or {})
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize(
    "duplicate",
    [
        through_a_file,
        copy.deepcopy,
        lambda x: through_a_file(x, {"_use_new_zipfile_serialization": False}, weights_only=False),
    ],
)
def test_saving_keeps_values_and_sharing(other, duplicate):
    x = torch.arange(6.0, device=other)
    whole, part, empty = duplicate([x, x[2:], x.new_empty(0)])
    assert_on(other, (whole, part))
    whole.add_(1)
    assert part.tolist() == [3, 4, 5, 6] and x[0].item() == 0 and empty.shape == (0,)
    assert pickle.loads(pickle.dumps(x)).tolist() == x.tolist()


def test_map_location(device, other):
    x = torch.arange(3.0)
    for source, target in ((device, "cpu"), ("cpu", device), (device, other), ("cpu", "iree")):
        loaded = through_a_file(x.to(source), map_location=target)
        assert loaded.device == x.to(target).device and loaded.tolist() == [0, 1, 2]


def test_storages(device):
    x = torch.arange(4.0, device=device)
    storage, doubled = x.untyped_storage(), x * 2
    assert x[1:].data_ptr() == x.data_ptr() + 4 != doubled.data_ptr() + 4
    assert storage[4:8].cpu().tolist() == torch.ones(1).view(torch.uint8).tolist()
    alias = torch.empty(0, device=device).set_(storage)
    assert alias.is_set_to(x)
    storage.resize_(0)
    assert x.untyped_storage().nbytes() == 0
    storage.resize_(32)
    assert x.copy_(doubled).tolist() == alias.tolist() == [0, 2, 4, 6]
    with pytest.raises(RuntimeError, match="different device"):
        x.set_(torch.ones(2).untyped_storage())


def test_code_that_believes_in_devices(device):
    from torch.fx.experimental.proxy_tensor import make_fx

    class Tagged(torch.Tensor):
        pass

    x = torch.arange(3.0, device=device)
    assert repr(x) == "tensor([0., 1., 2.], device='iree:0')"
    assert type(x.as_subclass(Tagged) + 1) is Tagged
    assert make_fx(lambda a: a * x)(x + 1)(x).tolist() == [0, 1, 4]
    assert torch.func.vmap(torch.func.grad(lambda a: a * a))(x).tolist() == [0, 2, 4]
    assert torch.func.jvp(lambda a: a * a, (x,), (x,))[1].tolist() == [0, 2, 8]
    with torch.device(device):
        assert nn.Linear(3, 2).weight.device == device


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_a_script_is_saved_and_loaded(device):
    file, model, x = io.BytesIO(), nn.Linear(3, 2).to(device), torch.arange(3.0, device=device)
    torch.jit.save(torch.jit.script(model), file)
    assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(x), model(x))


def test_a_fallback_is_counted(device):
    matrix = torch.eye(2) * 2
    with pytest.raises(eager_iree.UnsupportedOpError):
        torch.linalg.pinv(matrix.to(device))
    with eager_iree.options(strict=False), pytest.warns(eager_iree.FallbackWarning):
        inverse = torch.linalg.pinv(matrix.to(device))
        with pytest.raises(NotImplementedError, match="only dense"):
            inverse.to_sparse()
    assert inverse.device == device and inverse.tolist() == [[0.5, 0], [0, 0.5]]
    assert eager_iree.stats().fallbacks["aten._linalg_svd.default"] == 1


def test_pinned_memory(device):
    assert torch.ones(3).pin_memory()[1:].is_pinned() and not torch.ones(3).is_pinned()
    (batch,) = torch.utils.data.DataLoader(torch.arange(4.0), batch_size=4, pin_memory=True)
    assert batch.is_pinned() and batch.to(device, non_blocking=True).to("cpu", non_blocking=True).tolist() == [
        0,
        1,
        2,
        3,
    ]


def test_the_accelerator_and_its_memory(device, other):
    assert torch.accelerator.current_accelerator().type == "iree" and torch.get_device_module(device) is torch.iree
    assert torch.accelerator.device_count() == torch.iree.device_count() > other.index
    start, end = torch.iree.Event(enable_timing=True), torch.iree.Event(enable_timing=True)
    start.record()
    torch.iree.reset_peak_memory_stats(other)
    before = torch.iree.memory_allocated(other)
    x = torch.ones(1000, device=other)
    assert torch.accelerator.memory_allocated(other) == before + 4000
    del x
    end.record()
    torch.accelerator.synchronize(), torch.iree.empty_cache()
    assert (torch.iree.memory_allocated(other), torch.iree.max_memory_allocated(other)) == (before, before + 4000)
    assert start.elapsed_time(end) >= 0
