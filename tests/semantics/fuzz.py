"""Compares random programs with eager PyTorch for a given time, and prints a minimal form of each failure.

python -m tests.semantics.fuzz --seconds 600 --dtypes float32 int64 --devices cpu vulkan

The device `numpy` interprets kernels instead of compiling them. It checks planning and fusion, though not
the generated code, on far more programs in the same time.
"""

import argparse
import itertools
import random
import sys
import time

import torch

import eager_iree
from tests.backends.numpy_backend import NumpyBackend

from .programs import check, generate, shrink

DTYPES = "float32 float64 float16 bfloat16 int64 int32 int16 int8 uint8 bool".split()
_INTERPRETER = NumpyBackend()


def failure(lines, device, fuse):
    try:
        with eager_iree.options(strict=True, fuse=fuse):
            check(lines, _INTERPRETER if device == "numpy" else device)
    except (AssertionError, RuntimeError, KeyError, AttributeError) as error:
        return error
    return None


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=60, help="stop after this long")
    parser.add_argument("--seeds", type=int, nargs="+", help="run just these (default: fresh ones)")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--devices", nargs="+", default=["cpu"])
    parser.add_argument("--length", type=int, default=30, help="lines in a program")
    parser.add_argument("--pause", type=float, default=0, help="seconds to sleep after each program")
    options = parser.parse_args(arguments)
    first = random.SystemRandom().randrange(10**9)
    start, programs, failures = time.monotonic(), 0, 0
    for seed in options.seeds or itertools.count(first):
        if time.monotonic() - start > options.seconds:
            break
        # Two dtypes at a time: with more, few pairs of tensors would suit a product or a write.
        dtypes = [getattr(torch, name) for name in random.Random(seed).choices(options.dtypes, k=2)]
        lines, device = generate(seed, dtypes, options.length), options.devices[seed % len(options.devices)]
        programs += 1
        for fuse in (False, True):
            if failure(lines, device, fuse) is not None:
                failures += 1
                lines = shrink(lines, lambda shorter: failure(shorter, device, fuse) is not None)  # noqa: B023
                error = failure(lines, device, fuse)
                print(f"# seed {seed}, {device}, fuse={fuse}: {error!r:.400}", *lines, "", sep="\n", flush=True)
                break
        time.sleep(options.pause)
    seeds = options.seeds or f"from {first}"
    print(f"{programs} programs in both modes, seeds {seeds}, {time.monotonic() - start:.0f} s: {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
