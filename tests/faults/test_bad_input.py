"""Bad input gives PyTorch's error or a clear one of ours, and changes no tensor."""

import re
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import eager_iree
from eager_iree import DeviceUnavailableError, EagerIREEError, options, unwrap, wrap


def operands():
    return torch.arange(6.0).reshape(2, 3), torch.tensor([[4, 0, -3], [1, 9, 2]])


BAD_CALLS = {
    "broadcast": lambda x, n: x + x.t(),
    "broadcast_in_place": lambda x, n: x[0].add_(x),
    "product_shapes": lambda x, n: x @ x,
    "product_dtypes": lambda x, n: torch.mm(x, x.t().double()),
    "product_into_out": lambda x, n: torch.mm(x, x, out=x),
    "float_into_int": lambda x, n: n.mul_(x),
    "float_into_int_out": lambda x, n: torch.add(x, 1, out=n),
    "float_scalar_into_int": lambda x, n: n.add_(0.5),
    "overflowing_fill": lambda x, n: n.view(torch.int8).fill_(300),
    "integer_softmax": lambda x, n: n.softmax(0),
    "bitwise_floats": lambda x, n: x.bitwise_and_(x),
    "dimension": lambda x, n: x.sum(2),
    "view_size": lambda x, n: x.view(4),
    "view_past_storage": lambda x, n: x.as_strided((3, 3), (3, 1)),
    "negative_size": lambda x, n: x.new_zeros(-1),
    "negative_resize": lambda x, n: x.resize_(-1),
    "cat_shapes": lambda x, n: torch.cat([x, x.t()]),
    "cat_into_operand": lambda x, n: torch.cat([x, x], out=x),
    "empty_maximum": lambda x, n: x[:0].max(),
    "select": lambda x, n: x[2],
    "index": lambda x, n: x[n[1]],
    "float_index": lambda x, n: x[x],
    "far_index": lambda x, n: x.index_select(1, n[1] * 10**12),
    "gather": lambda x, n: x.gather(1, n),
    "embedding": lambda x, n: F.embedding(n, x),
    "class": lambda x, n: F.cross_entropy(x, n[1, :2]),
    "write_index": lambda x, n: x.view(-1).__setitem__(n[1], 5.0),
    "scatter": lambda x, n: x.scatter_(1, n, 5.0),
    "index_add": lambda x, n: x.index_add_(1, n[1], x + 1),
    "mask_shape": lambda x, n: x.__setitem__(n.t() > 0, 1.0),
    "division_by_zero": lambda x, n: n // n,
    "division_by_zero_in_place": lambda x, n: n[1].div_(n[0], rounding_mode="trunc"),
    "remainder_by_zero": lambda x, n: n.remainder_(0),
    "negative_integer_power": lambda x, n: n.pow_(-1),
    "overlap": lambda x, n: x.view(-1)[1:].copy_(x.view(-1)[:-1]),
    "probability": lambda x, n: x.bernoulli_(2.0),
    "meta_operand": lambda x, n: x.add_(torch.ones(2, 3, device="meta")[0].expand(4, 3)),
    "copy_from_meta": lambda x, n: x.copy_(torch.ones(2, 3, device="meta")),
    "sparse_operand": lambda x, n: x.add_(torch.eye(4).to_sparse()),
    "not_a_number": lambda x, n: x + "1",
}


@pytest.mark.parametrize("call", BAD_CALLS.values(), ids=BAD_CALLS)
def test_a_bad_call_raises_as_in_eager(call, fuse):
    with pytest.raises((RuntimeError, IndexError, ValueError, TypeError)) as expected:
        call(*operands())
    wrapped = wrap(operands())
    message = re.escape(str(expected.value).splitlines()[0]).replace("'Tensor'", "'TorchMLIRTensor'")
    for _ in range(2):
        with pytest.raises(expected.type, match=message):
            call(*wrapped)
            eager_iree.synchronize()
    torch.testing.assert_close(unwrap(wrapped), operands(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("sparse", lambda: torch.eye(2).to_sparse()),
        ("sparse_csr", lambda: torch.eye(2).to_sparse_csr()),
        ("quantized", lambda: torch.quantize_per_tensor(torch.eye(2), 0.1, 0, torch.qint8)),
        ("meta", lambda: torch.eye(2, device="meta")),
        ("nested", lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])),
        ("MaskedTensor", lambda: torch.masked.masked_tensor(torch.ones(2), torch.ones(2, dtype=torch.bool))),
        ("lazy", nn.UninitializedBuffer),
    ],
)
def test_only_dense_tensors_can_be_wrapped(kind, make):
    model = nn.Linear(2, 2)
    model.register_buffer("odd", make())
    for value in (model.odd, model):
        with pytest.raises(EagerIREEError, match=kind):
            wrap(value)
    assert type(model.weight) is nn.Parameter


def test_bad_arguments():
    x = torch.ones(2)
    for name in ("tpu", "", "cpu:x", "cpu:3"):
        with pytest.raises(DeviceUnavailableError):
            wrap(x, name)
    with pytest.raises(TypeError, match="device must be"):
        wrap(x, eager_iree.EagerModeIREELinalgOnTensorsBackend)
    with pytest.raises(TypeError, match="takes a tensor"):
        eager_iree.TorchMLIRTensor([1.0])
    with pytest.raises(ValueError, match="fuse must be True or False"), options(fuse="no"):
        pass
    with pytest.raises(TypeError, match="fused"):
        options(fused=True)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("EAGER_IREE_STRICT", "maybe"),
        ("EAGER_IREE_FUSE", "2"),
        ("EAGER_IREE_DEBUG", "-1"),
        ("EAGER_IREE_DEVICE", "abacus"),
        ("EAGER_IREE_CACHE_MB", "1 GB"),
        ("EAGER_IREE_COMPILE_TIMEOUT", "0"),
    ],
)
def test_a_bad_environment_value_is_named(name, value, monkeypatch, tmp_path):
    monkeypatch.setenv("EAGER_IREE_CACHE_DIR", str(tmp_path))
    x, errors = wrap(torch.ones(2), eager_iree.EagerModeIREELinalgOnTensorsBackend("cpu")), []

    def use():  # A new thread reads its options afresh.
        try:
            eager_iree.EagerModeIREELinalgOnTensorsBackend()
            x.neg_().tolist()
        except EagerIREEError as error:
            errors.append(str(error))

    with monkeypatch.context() as patch:
        patch.setenv(name, value)
        thread = threading.Thread(target=use)
        thread.start()
        thread.join()
    assert len(errors) == 1 and repr(value) in errors[0]
    assert x.tolist() == [1, 1] and x.neg_().tolist() == [-1, -1]


def test_code_that_asks_for_a_raw_pointer_gets_an_error():
    layer = eager_iree.wrap(torch.nn.Linear(2, 2).requires_grad_(False))
    for tensor in layer.weight, layer.bias, layer.bias + 1:
        with pytest.raises(RuntimeError, match="data pointer"):
            torch._C._to_dlpack(tensor)


def test_plain_operands_that_overlap_are_refused_as_in_eager(fuse):
    factor, plain = eager_iree.wrap(torch.full((4,), 2.0)), torch.arange(16.0).view(4, 4)
    for _ in range(2):
        plain.addcmul_(torch.zeros(4, 4).t(), factor)  # The same plan, without an overlap.
        for call in (lambda: plain.addcmul_(plain.t(), factor), lambda: torch.add(plain[1:], factor, out=plain[:-1])):
            with pytest.raises(RuntimeError, match="single memory location"):
                call()
    assert plain.equal(torch.arange(16.0).view(4, 4))
    assert plain[:, 0].addcmul_(plain[:, 1], factor).tolist() == [2, 14, 26, 38]
