"""Values that PyTorch refuses are refused, with its error, and those beside them are not."""

import pytest
import torch
import torch.nn.functional as F

import eager_iree

from ..backends.numpy_backend import NumpyBackend

NUMPY = NumpyBackend()


def _assert_same_outcome(call, *args, device=NUMPY):
    def outcome(*args):
        try:
            return str(call(*args).tolist())
        except RuntimeError as error:
            return str(error)

    assert outcome(*eager_iree.wrap(args, device)) == outcome(*args)


@pytest.mark.parametrize("labels", [[0, 2], [0, 3], [-1, 1], []])
@pytest.mark.parametrize("count", [-1, 0, 3])
@pytest.mark.parametrize("inference", [False, True])
def test_one_hot(labels, count, inference):
    with torch.inference_mode(inference):
        _assert_same_outcome(lambda x: F.one_hot(x, count), torch.tensor(labels, dtype=torch.int64))


@pytest.mark.parametrize("call", [torch.quantile, torch.nanquantile])
@pytest.mark.parametrize("q", [[0.0, 1.0], [0.5, -0.01], [1.01], [torch.nan]])
def test_quantiles(call, q):
    _assert_same_outcome(call, torch.arange(5.0), torch.tensor(q))


FILLS = {
    "masked_fill": lambda x, value: x.masked_fill(x == 0, value),
    "index_fill": lambda x, value: x.index_fill(0, x.long(), value),
    "fill": lambda x, value: x.clone().fill_(value) * 0,
    "linspace": lambda x, value: torch.linspace(value, value, 2, out=x.clone()),
}


@pytest.mark.parametrize("name", FILLS)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.float16, torch.float32])
def test_tensors_that_stand_for_numbers(name, dtype):
    for value in (127, 128, 255, 256, -255, -256, 65505, 2**31, 255.5, -0.5, 2.0**31, 1e39, torch.inf, torch.nan):
        if name != "linspace" or abs(value) != torch.inf:
            given = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
            _assert_same_outcome(FILLS[name], torch.zeros(2, dtype=dtype), given)


def test_a_refused_fill_writes_nothing(fuse):
    x = eager_iree.wrap(torch.ones(4, dtype=torch.int8))
    with pytest.raises(RuntimeError, match="without overflow"):
        x.masked_fill_(x > 0, eager_iree.wrap(torch.tensor(300)))
    assert x.tolist() == [1] * 4


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16])
def test_divisors_that_wrap_around_to_zero(dtype):
    x = torch.tensor([7, 100], dtype=dtype)
    for divisor in (2**17 + 3, 2**17, -(2**17) - 3, -(2**17)):
        for call in (torch.remainder, torch.Tensor.fmod_, torch.floor_divide, torch.div):
            _assert_same_outcome(lambda x, call=call, by=divisor: call(x.clone(), by), x)
        _assert_same_outcome(lambda x, by=divisor: x.div(by, rounding_mode="trunc"), x)
