"""How fast products of few rows stream their weights, beside the speed at which this machine reads memory."""

import argparse
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import eager_iree
from eager_iree.bench import report
from eager_iree.bench.cli import positive
from eager_iree.bench.measure import machine
from eager_iree.bench.timing import Contender, race

aten = torch.ops.aten

_GROUP = 128
# The most that a result may differ from PyTorch's, as a share of its largest element.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}


class Format(NamedTuple):
    """`weights(k, n)` makes what `product(x, *weights)` reads."""

    dtype: torch.dtype
    weights: Callable[[int, int], tuple[torch.Tensor, ...]]
    product: Callable[..., torch.Tensor]


def _int8(k: int, n: int) -> tuple[torch.Tensor, ...]:
    return torch.randint(-128, 128, (n, k), dtype=torch.int8), torch.rand(n, dtype=torch.bfloat16)


def _int4(k: int, n: int) -> tuple[torch.Tensor, ...]:
    return torch.randint(256, (n, k // 2), dtype=torch.uint8), torch.randn(k // _GROUP, n, 2, dtype=torch.bfloat16)


def _float_formats(dtype: torch.dtype) -> dict[str, Format]:
    name = str(dtype).removeprefix("torch.")
    return {
        f"{name}, `linear`": Format(dtype, lambda k, n: (torch.randn(n, k).to(dtype),), F.linear),
        f"{name}, `mm`": Format(dtype, lambda k, n: (torch.randn(k, n).to(dtype),), torch.mm),
    }


def _formats() -> dict[str, Format]:
    return {name: found for dtype in _TOLERANCES for name, found in _float_formats(dtype).items()} | {
        "int8, `_weight_int8pack_mm`": Format(torch.bfloat16, _int8, torch._weight_int8pack_mm),
        "int8, as torchao multiplies it": Format(torch.bfloat16, _int8, lambda x, w, s: x @ w.t().to(x.dtype) * s),
        "int4, `_weight_int4pack_mm_for_cpu`": Format(
            torch.bfloat16, _int4, lambda x, w, s: aten._weight_int4pack_mm_for_cpu(x, w, _GROUP, s)
        ),
    }


def _contender(function: Callable[..., Any], calls: list[tuple[torch.Tensor, ...]]) -> Contender:
    return Contender(lambda: [function(*operands) for operands in calls], eager_iree.synchronize)


def measure(name: str, form: Format, args: argparse.Namespace, readers: dict[str, Contender]) -> list[str]:
    """Each call reads another copy of the weight, and together they are larger than the cache."""
    x, first = torch.randn(args.rows, args.depth).to(form.dtype), form.weights(args.depth, args.columns)
    size = sum(part.nbytes for part in first)
    copies = -(-args.megabytes * 10**6 // size)
    plain = [(x, *(part.clone() for part in first)) for _ in range(copies)]
    wrapped = eager_iree.wrap(plain)
    expected, actual = form.product(*plain[0]).float(), eager_iree.unwrap(form.product(*wrapped[0])).float()
    if not (actual - expected).abs().max() <= _TOLERANCES[form.dtype] * expected.abs().max():
        sys.exit(f"the result differs from PyTorch's: {name}")
    ways = {"torch": _contender(form.product, plain), "iree": _contender(form.product, wrapped)}
    timings = race(ways | readers, args.rounds, 0)
    read = args.megabytes * 1e6 / min(timings[reader].median for reader in readers)
    theirs, ours = (copies * size / timings[way].median for way in ways)
    return [name, *(f"{speed / 1e9:.1f}" for speed in (read, theirs, ours)), f"{ours / read:.0%}"]


def main() -> None:
    formats = _formats()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", metavar="WORD", help="only the formats whose names start with one")
    parser.add_argument("--rows", type=positive, default=1)
    parser.add_argument("--depth", type=positive, default=2048, help=f"a multiple of {_GROUP}")
    parser.add_argument("--columns", type=positive, default=4096, help="a multiple of 16")
    parser.add_argument("--megabytes", type=positive, default=512, help="of weights; several times the largest cache")
    parser.add_argument("--threads", type=positive, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=positive, default=9)
    args = parser.parse_args()
    chosen = [name for name in formats if name.startswith(tuple(args.formats) or "")]
    if args.depth % _GROUP or args.columns % 16 or not chosen:
        parser.error(f"the depth must be a multiple of {_GROUP}, the columns one of 16, and a format must be chosen")
    torch.set_num_threads(args.threads)
    memory = torch.ones(args.megabytes * 10**6 // 4)
    # The read bandwidth is that of the fastest of these, which run in the same rounds as the products.
    readers = {
        "sum": _contender(torch.sum, [(memory,)]),
        "our sum": _contender(torch.sum, [(eager_iree.wrap(memory),)]),
    }
    readers["dot"] = _contender(torch.dot, [memory.chunk(2)])
    with eager_iree.options(strict=True):
        lines = [measure(name, formats[name], args, readers) for name in chosen]
    print(report.markdown(["Weights", "Read, GB/s", "PyTorch, GB/s", "eager_iree, GB/s", "Of the read speed"], lines))
    print(report.printable(f"\nOn {report.hardware(machine('cpu'))}"))


if __name__ == "__main__":
    main()
