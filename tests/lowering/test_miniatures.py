"""Errors and layouts are eager's at every size, and finding them costs little at any size."""

import pytest
import torch
import torch.nn.functional as F

import eager_iree
from eager_iree.dispatch.composite import OnDevice
from eager_iree.dispatch.dispatcher import dispatch
from eager_iree.lowering import metadata, rules
from eager_iree.lowering.call import flatten

from ..backends.numpy_backend import NumpyBackend


def _outcome(call, *operands):
    try:
        result = call(*operands)
    except (RuntimeError, IndexError) as error:
        return type(error), str(error).splitlines()[0]
    return result.shape, [stride for size, stride in zip(result.shape, result.stride()) if size > 1]


CALLS = {
    "no dilation": lambda x, w: F.conv2d(x, w, dilation=0),
    "no taps": lambda x, w: F.conv2d(x, w[..., :0]),
    "groups": lambda x, w: F.conv2d(x, w[:, :1], groups=3),
    "output padding": lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 2),
    "strided": lambda x, w: F.conv2d(x, w, None, 3, 1),
    "transposed": lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1),
    "volume": lambda x, w: F.conv3d(x.unsqueeze(2), w.unsqueeze(2)),
    "negative padding": lambda x, w: F.unfold(x, 3, padding=-1),
    "patches": lambda x, w: F.unfold(x, 3, 1, 1, 2),
    "vanishing": lambda x, w: F.interpolate(x, scale_factor=0.001, mode="bilinear"),
    "integer resize": lambda x, w: F.interpolate(x.long(), size=(7, 9), mode="bicubic"),
    "shuffle": lambda x, w: F.channel_shuffle(x, 2),
    "uneven shuffle": lambda x, w: F.channel_shuffle(x, 3),
    "pixels": lambda x, w: F.pixel_shuffle(x, 2),
    "reflection": lambda x, w: F.pad(x, (x.shape[3], 0, 0, 0), "reflect"),
    "pool": lambda x, w: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    "pool padding": lambda x, w: F.max_pool2d(x, 2, padding=2),
    "line pool": lambda x, w: F.max_pool1d(x.flatten(2), 2),
    "group norm": lambda x, w: F.group_norm(x, 2),
    "wide mask": lambda x, w: F.scaled_dot_product_attention(x[:, :, :1], x, x, x[:, :1, :, :-1]),
    "float lengths": lambda x, w: F.ctc_loss(x[0], w[0, :, 0].long(), w[0, 0, 0], w[0, 0, 0]),
}


@pytest.mark.parametrize("name", CALLS)
def test_errors_and_strides_are_eagers_at_any_size(name):
    backend = NumpyBackend()
    for batch, side in ((1, 4), (1, 72), (2, 36)):
        for layout in (torch.contiguous_format, torch.channels_last):
            operands = torch.ones(batch, 4, side, side + 1).to(memory_format=layout), torch.ones(4, 4, 3, 3)
            with eager_iree.options(strict=True):
                assert _outcome(CALLS[name], *eager_iree.wrap(operands, backend)) == _outcome(CALLS[name], *operands)


@pytest.fixture
def probed(monkeypatch):
    """The most elements that an operand or result has in each call that PyTorch is asked about."""
    sizes, describe = [], metadata._description

    def spy(call, results, args, kwargs):
        sizes.append(max(x.numel() for x in flatten([results, args, kwargs]) if torch.is_tensor(x)))
        return describe(call, results, args, kwargs)

    monkeypatch.setattr(metadata, "_description", spy)
    return sizes


class Described(Exception):
    pass


@pytest.fixture
def shape_of(monkeypatch):
    """Plans a call on operands of the given shapes as far as its result's shape. It runs nothing."""

    def stop(call, description):
        raise Described(flatten(description.results)[0].shape)

    def shape_of(call, *shapes):
        one = eager_iree.wrap(torch.ones(()), NumpyBackend())
        with monkeypatch.context() as patch, pytest.raises(Described) as stopped:
            patch.setattr(rules, "lower", stop)
            call(*(one.expand(shape) for shape in shapes))
        return stopped.value.args[0]

    return shape_of


N = 100_000


@pytest.mark.parametrize(
    ("call", "shapes", "expected"),
    [
        (lambda x, w: F.conv2d(x, w, None, 2, 1), [(64, 512, N, N), (256, 512, 3, 3)], (64, 256, N // 2, N // 2)),
        (lambda x, w: F.conv2d(x, w, padding=N), [(2, 2, 4, 4), (2, 2, 3, 3)], (2, 2, 2 * N + 2, 2 * N + 2)),
        (lambda x, w: F.conv_transpose2d(x, w, stride=N), [(2, 2, 4, 4), (2, 2, 1, 1)], (2, 2, 3 * N + 1, 3 * N + 1)),
        (lambda x: F.interpolate(x, (N, N), mode="bilinear"), [(1, 3, 4, 4)], (1, 3, N, N)),
        (lambda x: F.pad(x, (0, N, N, 0)), [(4, 4)], (N + 4, N + 4)),
        (lambda x: F.max_pool2d(x, 3, 2, 1), [(8, 8, N, N)], (8, 8, N // 2, N // 2)),
        (lambda x: F.unfold(x, 2, stride=2), [(8, 8, N, N)], (8, 32, N * N // 4)),
        (lambda x: torch.cat([x, x[1:]]), [(N, N)], (2 * N - 1, N)),
        (lambda x: x.new_empty_strided((N, N), (1, N)), [()], (N, N)),
    ],
)
def test_a_huge_call_is_asked_about_in_miniature(call, shapes, expected, shape_of, probed):
    assert shape_of(call, *shapes) == expected
    assert max(probed, default=0) < 1000


def test_new_lengths_ask_pytorch_nothing(shape_of, probed):
    def step(length):
        cache, token = (1, 6, length, 16), (1, 6, 1, 16)
        assert shape_of(lambda a, b: torch.cat([a, b], 2), cache, token) == (1, 6, length + 1, 16)
        assert shape_of(lambda a: a * (length + 0.5), cache) == cache

    step(40)
    probed.clear()
    for length in range(41, 50):
        step(length)
    assert not probed


def test_an_out_of_the_right_size_is_not_said_to_be_resized(recwarn, capfd):
    x, out = eager_iree.wrap((torch.ones(10, 7), torch.ones(20, 7)), NumpyBackend())
    torch.cat([x, x], out=out)
    assert not recwarn.list and "resized" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("factory", "arguments", "dtype"),
    [(torch.arange, bounds, torch.float32) for bounds in [(0, 1000, 0.1), (1, 1001.3, 0.1), (9e4, -7, -3), (20001,)]]
    + [(torch.arange, bounds, torch.int64) for bounds in [(5, 90001, 7), (90001, -5, -7), (0.5, 9000.7)]]
    + [
        (triangle, (rows, columns, offset), torch.int64)
        for triangle in (torch.tril_indices, torch.triu_indices)
        for rows, columns in ((200, 130), (130, 200))
        for offset in (-300, -40, 0, 90, 300)
    ],
)
def test_a_large_factory_has_eagers_length(factory, arguments, dtype, shape_of):
    def make(x):
        with OnDevice(dispatch, x._view.layout.device):
            factory(*arguments, dtype=dtype)

    assert shape_of(make, ()) == factory(*arguments, dtype=dtype).shape
