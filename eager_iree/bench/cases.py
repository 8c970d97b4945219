"""The standard set of ops. Sizes are those of small encoders, decoders and vision models."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import randn


class Case(NamedTuple):
    """An op to time. `make` builds the arguments of `run`, and with `gradients` autograd records each call.

    Groups: tiny, matmul, convolution, op and chain.
    """

    name: str
    group: str
    run: Callable[..., Any]
    make: Callable[[], tuple]
    gradients: bool = False


def _floats(*shapes: tuple[int, ...]) -> Callable[[], tuple]:
    return lambda: tuple(randn(shape) for shape in shapes)


def _linear(m: int, k: int, n: int) -> Case:
    return Case(f"linear {m}x{k}x{n}", "matmul", F.linear, _floats((m, k), (n, k), (n,)))


def _convolution(batch: int, channels: int, side: int, out: int, window: int, stride: int = 1) -> Case:
    name = f"conv {window}x{window}/{stride} {batch}x{channels}x{side}x{side} to {out}"
    make = _floats((batch, channels, side, side), (out, channels, window, window))
    return Case(name, "convolution", lambda x, w: F.conv2d(x, w, None, stride, window // 2), make)


def _convolution_backward(grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> Any:
    ones, wanted = [1, 1], [True, True, False]
    return torch.ops.aten.convolution_backward(grad, x, weight, None, ones, ones, ones, False, [0, 0], 1, wanted)[:2]


def _attention(batch: int, length: int, heads: int, features: int) -> Case:
    def run(*parts: torch.Tensor) -> torch.Tensor:
        query, key, value = (part.transpose(1, 2) for part in parts)
        return F.scaled_dot_product_attention(query, key, value)

    return Case(
        f"attention {batch}x{heads}x{length}x{features}", "op", run, _floats(*[(batch, length, heads, features)] * 3)
    )


def _tanh_gelu(x: torch.Tensor) -> torch.Tensor:
    return 0.5 * x * (1.0 + torch.tanh(0.7978845608028654 * (x + 0.044715 * torch.pow(x, 3.0))))


def _rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def _rotary(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin


def _adamw(weight: torch.Tensor, grad: torch.Tensor, mean: torch.Tensor, square: torch.Tensor) -> torch.Tensor:
    weight.mul_(1 - 1e-5)
    mean.lerp_(grad, 0.1)
    square.mul_(0.999).addcmul_(grad, grad, value=0.001)
    return weight.addcdiv_(mean, (square.sqrt() / 0.3).add_(1e-8), value=-1e-3)


def _with_gradients(case: Case) -> Case:
    if case.name == "add_ 8":
        # A leaf cannot be written, and writing one tensor again and again would record an ever longer chain.
        case = case._replace(name="clone and add_ 8", run=lambda a, b: a.clone().add_(b))
    return case._replace(name=f"{case.name}, with gradients", gradients=True)


_M = 1 << 20

_TINY = [
    Case("add 8", "tiny", lambda a, b: a + b, _floats((8,), (8,))),
    Case("view", "tiny", lambda a: a.view(2, 4), _floats((8,))),
    Case("torch.add 8", "tiny", torch.add, _floats((8,), (8,))),
    Case("add_ 8", "tiny", lambda a, b: a.add_(b), _floats((8,), (8,))),
    Case("sum 8", "tiny", torch.sum, _floats((8,))),
    Case("relu 8", "tiny", torch.relu, _floats((8,))),
    Case("mul 8 by 2", "tiny", lambda a: a * 2, _floats((8,))),
    Case("cat 2 of 8", "tiny", lambda a, b: torch.cat((a, b)), _floats((8,), (8,))),
    Case("slice", "tiny", lambda a: a[2:6], _floats((8,))),
    Case("linear 1x8x8", "tiny", F.linear, _floats((1, 8), (8, 8), (8,))),
]

STANDARD = [
    *_TINY,
    *map(_with_gradients, _TINY),
    _linear(256, 384, 1536),
    _linear(256, 1536, 384),
    _linear(197, 768, 3072),
    _linear(128, 768, 768),
    _linear(77, 515, 1001),
    _linear(16, 768, 3072),
    _linear(1, 768, 3072),
    Case("mm 1x768x2304", "matmul", torch.mm, _floats((1, 768), (768, 2304))),
    Case("mm 1024x1024x1024", "matmul", torch.mm, _floats((1024, 1024), (1024, 1024))),
    Case("mm 1024x512x256, left transposed", "matmul", lambda a, b: a.t() @ b, _floats((512, 1024), (512, 256))),
    Case("bmm 48x128x64x128", "matmul", torch.bmm, _floats((48, 128, 64), (48, 64, 128))),
    _convolution(1, 3, 224, 64, 7, 2),
    _convolution(1, 64, 56, 64, 3),
    _convolution(1, 64, 56, 256, 1),
    _convolution(4, 128, 28, 128, 3),
    _convolution(1, 256, 28, 256, 3, 2),
    _convolution(1, 512, 7, 512, 3),
    Case(
        "conv 3x3 backward 8x64x28x28",
        "convolution",
        _convolution_backward,
        _floats((8, 64, 28, 28), (8, 64, 28, 28), (64, 64, 3, 3)),
    ),
    Case("add 1M", "op", lambda a, b: a + b, _floats((_M,), (_M,))),
    Case("add 16M", "op", lambda a, b: a + b, _floats((16 * _M,), (16 * _M,))),
    Case("mul 1001x1003 by a row", "op", lambda a, b: a * b, _floats((1001, 1003), (1003,))),
    Case("add 1024x1024, one transposed", "op", lambda a, b: a + b.t(), _floats((1024, 1024), (1024, 1024))),
    Case("mul_ 1M", "op", lambda a: a.mul_(-1.0), _floats((_M,))),
    Case("write 512x1024 into a slice", "op", lambda a, b: a[:, 7:1031].copy_(b), _floats((512, 2048), (512, 1024))),
    Case("transpose copy 1024x1024", "op", lambda a: a.t().contiguous(), _floats((1024, 1024))),
    Case("merge heads 8x12x197x64", "op", lambda a: a.transpose(1, 2).contiguous(), _floats((8, 12, 197, 64))),
    Case("cat 2 of 12x512x64", "op", lambda a, b: torch.cat((a, b), 1), _floats((12, 512, 64), (12, 512, 64))),
    Case("exp 1M", "op", torch.exp, _floats((_M,))),
    Case("tanh 1M", "op", torch.tanh, _floats((_M,))),
    Case("gelu 197x3072", "op", F.gelu, _floats((197, 3072))),
    Case("silu 512x1536", "op", F.silu, _floats((512, 1536))),
    Case("sum 1M", "op", torch.sum, _floats((_M,))),
    Case("sum 1024x1024 by rows", "op", lambda a: a.sum(1), _floats((1024, 1024))),
    Case("sum 1024x1024 by columns", "op", lambda a: a.sum(0), _floats((1024, 1024))),
    Case("argmax 16x50257", "op", lambda a: a.argmax(1), _floats((16, 50257))),
    Case("softmax 12x197x197", "op", lambda a: a.softmax(-1), _floats((12, 197, 197))),
    Case("log_softmax 32x50257", "op", lambda a: a.log_softmax(-1), _floats((32, 50257))),
    Case(
        "layer_norm 788x768", "op", lambda x, w, b: F.layer_norm(x, (768,), w, b), _floats((788, 768), (768,), (768,))
    ),
    Case(
        "batch_norm 8x64x56x56, training",
        "op",
        lambda x, w, b: F.batch_norm(x, None, None, w, b, True),
        _floats((8, 64, 56, 56), (64,), (64,)),
    ),
    Case("max_pool 1x64x112x112", "op", lambda x: F.max_pool2d(x, 3, 2, 1), _floats((1, 64, 112, 112))),
    Case("embedding 2048 of 30522x384", "op", F.embedding, lambda: (torch.randint(30522, (2048,)), randn(30522, 384))),
    _attention(1, 197, 12, 64),
    _attention(4, 64, 12, 32),
    Case("tanh GELU 1M", "chain", _tanh_gelu, _floats((1024, 1024))),
    Case("RMS norm 1M", "chain", _rms_norm, _floats((1024, 1024), (1024,))),
    Case("rotary embedding 1M", "chain", _rotary, _floats((2, 16, 512, 64), (512, 64), (512, 64))),
    Case("AdamW step 1M", "chain", _adamw, lambda: (randn(_M), randn(_M), randn(_M), randn(_M).square())),
]
