"""Helpers that tests share."""

import copy
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

import eager_iree

ROOT = Path(__file__).parents[1]


def assert_matches_eager(function, *args, device=None, **tolerances):
    """Runs `function` on plain and on wrapped copies of `args`. Compares the results, strides included,
    and the arguments afterwards."""
    plain, wrapped = copy.deepcopy(args), eager_iree.wrap(copy.deepcopy(args), device)
    torch.manual_seed(0)
    expected = function(*plain)
    torch.manual_seed(0)
    actual = function(*wrapped)
    torch.testing.assert_close(eager_iree.unwrap(actual), expected, equal_nan=True, **tolerances)
    assert _strides(actual) == _strides(expected)
    for after, reference in zip(wrapped, plain):
        if isinstance(after, torch.Tensor):
            torch.testing.assert_close(eager_iree.unwrap(after), reference, equal_nan=True, **tolerances)


def _strides(value):
    if isinstance(value, torch.Tensor):
        return [stride for size, stride in zip(value.shape, value.stride()) if size > 1] if value.numel() else []
    return [_strides(item) for item in value] if isinstance(value, list | tuple) else None


def with_gradients(function):
    """Makes `function` also return the gradient of its first result for each floating-point argument."""

    def run(*args):
        inputs = [x.requires_grad_() for x in args if isinstance(x, torch.Tensor) and x.is_floating_point()]
        results = function(*args)
        first = results[0] if isinstance(results, tuple) else results
        return results, torch.autograd.grad(first, inputs, torch.randn(first.shape, dtype=first.dtype))

    return run


def run_python(source, *, env=None, timeout=300, check=True):
    """Runs a script in a new process, with this checkout's package."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | {name: str(value) for name, value in (env or {}).items()}
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)
    assert not check or done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done
