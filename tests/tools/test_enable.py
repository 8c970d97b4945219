import copy
import io
import pickle
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import eager_iree
from eager_iree import TorchMLIRTensor, enable, unwrap
from tests.backends.numpy_backend import NumpyBackend


@pytest.fixture(scope="module")
def backend():
    """Where ops go is the subject here, and this backend has no kernels to wait for."""
    return NumpyBackend()


def same_with_and_without(program, device):
    torch.manual_seed(0)
    expected = program()
    torch.manual_seed(0)
    with enable(device):
        actual = program()
    torch.testing.assert_close(unwrap(actual), expected)
    return actual


def test_new_tensors_and_modules_are_on_the_device(fuse):
    def program():
        layer = nn.Linear(4, 3)
        made = [torch.zeros(2), torch.arange(3), torch.randn(2, 4), torch.tensor([[1.0, 2.0]]), torch.tensor(3)]
        return [*made, layer.weight, layer(made[2])]

    assert all(isinstance(x, TorchMLIRTensor) for x in same_with_and_without(program, None))
    assert type(torch.zeros(2)) is torch.Tensor


def test_ops_on_plain_tensors_run_there_and_views_still_alias(backend):
    x = torch.arange(6.0)
    with enable(backend):
        doubled, view = x * 2, x[2:4]
        view.add_(10)
    assert doubled.backend is backend and doubled.tolist() == [0, 2, 4, 6, 8, 10]
    assert x.tolist() == [0, 1, 12, 13, 4, 5] and eager_iree.stats().launches == 2


def test_numpy_arrays_are_shared_or_copied_as_promised(backend):
    array = np.arange(4, dtype=np.float32)
    with enable(backend):
        shared, copied = torch.from_numpy(array), torch.tensor(array)
        shared.mul_(2)
        array[0] = 7
        assert shared.numpy().tolist() == [7, 2, 4, 6] and (shared + copied).numpy().tolist() == [7, 3, 6, 9]
    assert array.tolist() == [7, 2, 4, 6]


@pytest.mark.parametrize("zipped", [True, False])
def test_saving_loading_and_copying(backend, zipped):
    plain = torch.arange(6.0)

    def program():
        file, model = io.BytesIO(), nn.Linear(3, 2)
        torch.save({"model": model.state_dict(), "plain": plain}, file, _use_new_zipfile_serialization=zipped)
        loaded, other = torch.load(io.BytesIO(file.getvalue()), weights_only=zipped), nn.Linear(3, 2)
        other.load_state_dict(loaded["model"])
        copies = [pickle.loads(pickle.dumps(x)) for x in (plain, plain + 1)] + [copy.deepcopy(plain)]
        return other.weight, copy.deepcopy(model).bias, loaded["plain"] * 2, copies

    same_with_and_without(program, backend)


def test_the_random_state_is_pytorchs(backend):
    def program():
        state, first = torch.get_rng_state(), torch.rand(3)
        torch.set_rng_state(state)
        own = torch.randn(2, generator=torch.Generator().manual_seed(5))
        return first, torch.rand(3), own, nn.functional.dropout(torch.ones(8)), torch.randperm(5)

    same_with_and_without(program, backend)


def test_a_module_made_earlier_trains_and_can_be_assigned_to(backend):
    original = nn.Linear(3, 2)
    models = [copy.deepcopy(original), copy.deepcopy(original)]

    def program():
        model = models.pop()
        model(torch.ones(4, 3)).square().sum().backward()
        model.weight.data = model.weight.data - 0.1 * model.weight.grad
        torch.optim.SGD([model.bias], lr=0.1).step()
        return model.weight, model.bias, model.double()(torch.ones(1, 3, dtype=torch.float64))

    same_with_and_without(program, backend)


def test_lazy_modules_inference_mode_and_the_meta_device(backend):
    def program():
        plain = torch.from_numpy(np.ones((2, 5), np.float32))
        lazy = nn.LazyLinear(3)(plain)
        with torch.inference_mode():
            return lazy, nn.functional.linear(plain, plain), (torch.ones(2, 3, device="meta") + 1).shape

    assert isinstance(same_with_and_without(program, backend)[1], TorchMLIRTensor)


@pytest.mark.parametrize("workers", [0, 1])
def test_data_loaders(workers):
    def program():
        data = TensorDataset(torch.randn(6, 3), torch.from_numpy(np.arange(6)))
        return [[x + 1, y] for x, y in DataLoader(data, 4, shuffle=True, num_workers=workers, timeout=120 * workers)]

    same_with_and_without(program, None)


def test_it_nests_ends_with_an_error_and_leaves_other_threads_alone(backend):
    elsewhere = []
    with pytest.raises(RuntimeError, match="must match the size"), enable():
        with enable(backend):
            assert torch.empty(2).backend is backend
        assert torch.empty(2).backend is not backend
        thread = threading.Thread(target=lambda: elsewhere.append(torch.ones(2)))
        thread.start()
        thread.join()
        torch.empty(2) + torch.empty(3)
    assert type(elsewhere[0]) is type(torch.empty(2)) is torch.Tensor


def test_an_unknown_device_is_refused():
    with pytest.raises(eager_iree.DeviceUnavailableError), enable("tpu"):
        pass
