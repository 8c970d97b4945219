"""`wrap`, `unwrap` and the constructor."""

import collections
import dataclasses

import iree.runtime
import numpy as np
import pytest
import torch
from torch import nn

import eager_iree
from eager_iree import TorchMLIRTensor, unwrap, wrap


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.bool, torch.complex64], ids=str)
def test_round_trip_keeps_values_and_dense_strides(dtype):
    base = torch.arange(24).reshape(1, 2, 3, 4).to(dtype)
    last = base.contiguous(memory_format=torch.channels_last)
    for x in (base, base.mT, last, base[..., ::2], base[0, 1, 2, 3], base[:0], base.expand(2, 2, 3, 4), base.conj()):
        wrapped = wrap(x)
        back = unwrap(wrapped)
        assert (type(wrapped), type(back)) == (TorchMLIRTensor, torch.Tensor)
        assert wrapped.stride() == back.stride() == x.clone().stride()
        assert torch.equal(back, x)


def test_neither_direction_shares_memory(fuse):
    x = torch.zeros(1 << 14)
    wrapped = wrap(x)
    back = unwrap(wrapped)
    x.add_(1)
    back.add_(2)
    wrapped.add_(4)
    assert [t[0].item() for t in (x, back, wrapped)] == [1, 2, 4]


def test_both_sides_of_a_transfer_can_still_be_resized():
    source, operand = torch.ones(1 << 13), torch.ones(1 << 13)
    result = unwrap(wrap(source) + operand)
    assert [tensor.resize_(1 << 14)[0].item() for tensor in (source, operand, result)] == [1, 1, 2]


def test_a_leaf_stays_a_leaf_and_gradients_cross_otherwise():
    x = torch.ones(3, requires_grad=True)
    leaf = wrap(x)
    assert leaf.is_leaf and leaf.requires_grad
    unwrap(wrap(x * 2) * leaf).sum().backward()
    assert type(x.grad) is torch.Tensor and x.grad.tolist() == [2, 2, 2]
    assert type(leaf.grad) is TorchMLIRTensor and leaf.grad.tolist() == [2, 2, 2]


def test_containers_keep_their_types():
    Pair = collections.namedtuple("Pair", "left right")
    Batch = dataclasses.make_dataclass("Batch", ["ids"], frozen=True)
    x = torch.ones(2)
    given = collections.UserDict(pair=Pair(x, [x, "text", None]), batch=Batch(x), top=x.max(0), size=x.shape)
    wrapped = wrap(given)
    assert [type(item) for item in (wrapped, *wrapped.values())] == [type(item) for item in (given, *given.values())]
    assert wrapped["pair"].left is wrapped["pair"].right[0] is wrapped["batch"].ids
    assert type(wrapped["top"].values) is type(wrapped["batch"].ids) is TorchMLIRTensor
    assert given["pair"].left is x and type(unwrap(wrapped)["batch"].ids) is torch.Tensor


def test_a_module_changes_in_place_under_its_optimizer():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    model[2].weight = model[0].weight
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1), model[2].bias.detach().clone()
    assert wrap(model) is model
    assert all(type(tensor) is TorchMLIRTensor for tensor in model.state_dict().values())
    model[2](wrap(torch.ones(2))).sum().backward()
    optimizer.step()
    assert unwrap(model) is model and model[2].weight is model[0].weight
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())
    torch.testing.assert_close(model[2].bias, before - 1)


def test_a_module_that_a_graph_holds_is_still_moved():
    model = nn.Linear(2, 2)
    graph = model(torch.ones(2, requires_grad=True))
    assert type(wrap(model).weight) is TorchMLIRTensor and isinstance(model.weight, nn.Parameter)
    torch.testing.assert_close(unwrap(model(wrap(torch.ones(2)))), graph)


def test_a_module_wrapped_in_inference_mode_can_be_trained():
    model = nn.Linear(2, 1)
    with torch.inference_mode():
        wrap(model)
    model(wrap(torch.ones(2, requires_grad=True))).backward()
    assert model.weight.grad.tolist() == [[1, 1]]


def test_a_module_with_a_sparse_buffer_can_be_unwrapped():
    model = wrap(nn.Linear(2, 1))
    model.register_buffer("edges", torch.eye(2).to_sparse())
    assert type(unwrap(model).weight) is nn.Parameter


def test_constructor_and_elem(fuse):
    x = TorchMLIRTensor(torch.arange(6.0).reshape(2, 3), requires_grad=True)
    assert x.requires_grad and wrap(x) is x
    assert isinstance(x.backend, eager_iree.EagerModeIREELinalgOnTensorsBackend)
    array = (x + 1).t()[1:].elem
    for _ in range(4):  # These would take the array's memory, if it had gone back to the pool.
        unwrap(x.t()[1:] * 7)
    assert isinstance(array, iree.runtime.DeviceArray)
    np.testing.assert_array_equal(array.to_host(), [[2, 5], [3, 6]])
    assert TorchMLIRTensor(array).tolist() == [[2, 5], [3, 6]]


def test_printing():
    x = wrap(torch.tensor([[1.0, 2.0], [3.0, 4.5]], requires_grad=True))
    rows = "TorchMLIRTensor([[1.0000, 2.0000],\n                 [3.0000, 4.5000]]"
    assert str(x) == f"{x}" == rows + ", requires_grad=True)"
    assert repr(x * 1) == rows + ", grad_fn=<MulBackward0>)"
    assert repr(x.detach()[0].int()) == "TorchMLIRTensor([1, 2], dtype=torch.int32)"


@pytest.mark.parametrize(
    "misuse",
    [
        lambda plain, wrapped: setattr(plain, "data", wrapped),
        lambda plain, wrapped: plain.set_(wrapped),
        lambda plain, wrapped: plain.set_(wrapped, 0, (2,), (1,)),
        lambda plain, wrapped: wrapped.set_(plain),
        lambda plain, wrapped: wrapped.set_(plain.untyped_storage()),
    ],
)
def test_sharing_memory_with_the_host_is_refused(misuse):
    plain, wrapped = torch.zeros(2), wrap(torch.ones(2))
    with pytest.raises(RuntimeError):
        misuse(plain, wrapped)
    assert (plain.tolist(), wrapped.tolist()) == ([0, 0], [1, 1])
