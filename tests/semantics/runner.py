"""Runs a case of `cases.py` in eager PyTorch and on a device, and compares the two."""

import torch

import eager_iree

from . import cases

CASES = {name.removeprefix("case_"): case for name, case in vars(cases).items() if name.startswith("case_")}


def assert_same(actual, expected, where="result"):
    """Equal in structure, shape, dtype and value; float tensors up to rounding."""
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(eager_iree.unwrap(actual), expected, equal_nan=True, msg=lambda m: f"{where}: {m}")
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert type(actual) is type(expected) and len(actual) == len(expected), where
        for index, pair in enumerate(zip(actual, expected)):
            assert_same(*pair, f"{where}[{index}]")
    else:
        assert repr(actual) == repr(expected), f"{where}: {actual!r} is not {expected!r}"


def check_case(case, device=None):
    """`case(put)` gives the same with `put` as the identity and as `wrap`."""
    torch.manual_seed(0)
    expected = case(lambda value: value)
    torch.manual_seed(0)
    assert_same(case(lambda value: eager_iree.wrap(value, device)), expected)
