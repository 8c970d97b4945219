"""How samples are judged on which eager's own error is a matter of luck."""

import pytest
import torch

from .cases import ENTRIES, Case
from .compare import difference, snapshot
from .judge import _in_float64, _nearby


def differs(function, x, error, nearby=_nearby, entry="sum"):
    case = Case("", lambda place, x, args, kwargs: function(x), (x, (), {}))
    actual, expected = snapshot((function(x) + error, x)), snapshot((function(x), x))
    return difference(ENTRIES[entry], actual, expected, x, lambda: _in_float64(case), nearby=lambda: nearby(case))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_lucky_sample_excuses_only_eagers_usual_error(dtype):
    def cancel(x):  # Exact for whole numbers, and off by up to 5e-4 next to them.
        return (x + 8192) - 8192

    x = torch.arange(0.0, 1000.0, 10).to(dtype)
    assert differs(cancel, x, 3e-4, nearby=lambda case: [])
    assert not differs(cancel, x, 3e-4)
    assert differs(cancel, x, 3e-3) and differs(cancel, x, torch.nan)
    assert differs(lambda x: x * 3, x / 1024, 3e-4)


def test_rounding_that_takes_most_digits_is_no_discontinuity():
    x = torch.ones(3)

    def off_by(*errors):
        return lambda case: [(snapshot((x + error, x)), snapshot((x.double(), x))) for error in errors]

    assert not differs(torch.clone, x, 0.1, off_by(0.02, 0.05, 0.03, 0.01))
    assert differs(torch.clone, x, 0.3, off_by(0.02, 0.05, 0.03, 0.01))
    assert differs(torch.clone, x, 0.1, off_by(0.05, 0.05, 0, 0.05))


@pytest.mark.parametrize("entry", ["sum", "floor"])
def test_a_discontinuity_excuses_nothing(entry):
    def step(x):  # Next to whole numbers, float32 and float64 fall on different sides.
        return (x + 1024).floor() - 1024

    x = torch.arange(1.0, 9.0)
    assert differs(step, x, -1.0, entry=entry) and differs(step, x, 0.01, entry=entry)
