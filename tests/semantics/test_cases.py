import pytest

import eager_iree

from .runner import CASES, check_case


@pytest.mark.parametrize("name", CASES)
def test_case_agrees_with_eager(name, fuse):
    check_case(CASES[name])
    assert eager_iree.stats().launches > 0
