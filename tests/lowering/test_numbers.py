"""Numbers of one class share a plan, which is checked once. So PyTorch must treat them alike."""

import collections
import itertools
import math

import pytest
import torch

import eager_iree
from eager_iree.compat import torch as internals
from eager_iree.lowering.call import Signature
from eager_iree.lowering.numbers import BOUNDARIES, number_class
from eager_iree.ops import registry

from ..backends.numpy_backend import NumpyBackend

_FLOATS = [math.nan, 1e-300, 1e-44, 1e-39, 1e-6, 0.3, 3.0, 1e30, 1e200]
_FLOATS += [x for b in map(float, BOUNDARIES) for x in (b, b + 0.5, b + 1, b * 2, math.nextafter(b, math.inf))]
_INTEGERS = [b + step for b in BOUNDARIES if type(b) is int for step in (0, 1, 2)] + [1 << n for n in range(64)]
_SIGNED = [sign * x for x in _FLOATS + _INTEGERS for sign in (1, -1)]
NUMBERS = list({repr(x): x for x in _SIGNED if type(x) is float or -(1 << 63) <= x < 1 << 64}.values())
PAIRS = list(itertools.product([-3, 2, 3, 0.3, 0.7, 1e-40, 2.5, 3.5], repeat=2))


def _dynamic_ops():
    for key, rules in registry._table.items():
        for op in [key] if isinstance(key, internals.Op) else internals.overloads(key):
            schema = internals.schema(op)
            if (
                any(rule.dynamic for rule in rules)
                and not schema.is_mutable
                and [str(r.type) for r in schema.returns] == ["Tensor"]
            ):
                yield op


def _arguments(op, dtype):
    given = {"index": torch.zeros(2, dtype=torch.int64), "dtype": dtype, "rounding_mode": "floor"}
    given |= dict.fromkeys(("mask", "condition"), torch.ones(2, dtype=torch.bool))
    by_type = {"Tensor": torch.ones(2, dtype=dtype), "number": 1, "Optional[number]": 1, "bool": True, "int": 0}
    by_type |= {"float": 0.5, "List[int]": [1, 1], "str": "add"}
    return {
        a.name: given.get(a.name, by_type.get(str(a.type)))
        for a in internals.schema(op).arguments
        if a.name in given or "number" in str(a.type) or not a.has_default_value()
    }


def _verdict(op, arguments):
    try:
        return op(**arguments).dtype
    except RuntimeError as error:
        return None if "ZeroDivisionError" in str(error) else "refused"  # Kernels check their divisors.


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.uint8, torch.int32], ids=str)
def test_pytorch_treats_the_numbers_of_a_class_alike(dtype):
    mixed, tried = [], 0
    for op in _dynamic_ops():
        arguments, dynamic = _arguments(op, dtype), Signature(op).dynamic
        names = [name for name, value in arguments.items() if dynamic[name] and not torch.is_tensor(value)]
        trials = [([name], [(x,) for x in NUMBERS]) for name in names]
        trials += [(pair, PAIRS) for pair in itertools.combinations(names, 2)]
        for chosen, values in trials if names and _verdict(op, arguments) != "refused" else ():
            tried += 1
            classes = collections.defaultdict(dict)
            for value in values:
                if verdict := _verdict(op, arguments | dict(zip(chosen, value))):
                    classes[tuple(map(number_class, value))][verdict] = value
            mixed += [(op, chosen, verdicts) for verdicts in classes.values() if len(verdicts) > 1]
    assert tried > 40 and not mixed


@pytest.mark.parametrize(
    ("dtype", "run", "good", "bad"),
    [
        (torch.uint8, torch.Tensor.fill_, -255, -256),
        (torch.float16, torch.Tensor.fill_, 65504.0, 65530.0),
        (torch.float32, torch.celu, 0.5, 1e-300),
        (torch.uint8, lambda x, top: torch.nn.functional.hardtanh(x, 0, top), 255.5, 256.0),
        (torch.uint8, torch.remainder, 257, 512),
        (torch.int32, torch.fmod, (1 << 32) + 1, 1 << 33),
        (torch.uint8, torch.floor_divide, 257, 512),
        (torch.uint8, lambda x, n: x.div(n, rounding_mode="trunc"), 257, 512),
    ],
)
def test_a_cached_plan_skips_no_check(dtype, run, good, bad):
    plain = torch.ones(2, dtype=dtype)
    x = eager_iree.wrap(plain, NumpyBackend())
    assert run(x, good).tolist() == run(plain, good).tolist()
    for side in (plain, x):
        with pytest.raises(RuntimeError, match=r"overflow|ZeroDivisionError"):
            run(side, bad)


def test_true_division_by_such_a_number_is_no_error():
    x = torch.ones(2, dtype=torch.uint8)
    assert (eager_iree.wrap(x, NumpyBackend()) / 512).tolist() == (x / 512).tolist()
