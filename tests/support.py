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


def assert_as_accurate(function, *args, device=None):
    """Against float64, each result may be off by four times as much as eager's is, or else by a rounding."""

    def results(move):
        found = eager_iree.unwrap(function(*map(move, args)))
        return [found] if torch.is_tensor(found) else found

    exact = results(lambda x: x.to(torch.promote_types(x.dtype, torch.float64)))
    for ours, eager, truth in zip(
        results(lambda x: eager_iree.wrap(x, device)), results(torch.clone), exact, strict=True
    ):
        assert (ours.shape, ours.dtype, _strides(ours)) == (eager.shape, eager.dtype, _strides(eager))
        assert (ours - truth).norm() <= max(4 * (eager - truth).norm(), torch.finfo(eager.dtype).eps * truth.norm())


def _strides(value):
    if isinstance(value, torch.Tensor):
        return [stride for size, stride in zip(value.shape, value.stride()) if size > 1] if value.numel() else []
    return [_strides(item) for item in value] if isinstance(value, list | tuple) else None


def with_gradients(function):
    """Makes `function` also return the gradient of its first result for each floating-point argument."""

    def run(*args):
        inputs = [x.requires_grad_() for x in args if torch.is_tensor(x) and (x.is_floating_point() or x.is_complex())]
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
