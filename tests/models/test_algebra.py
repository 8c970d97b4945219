"""Programs that need complex numbers, Fourier transforms or solvers."""

import pytest

from tests.devices.workloads import ALGEBRA_WORKLOADS
from tests.semantics.runner import check_case


@pytest.mark.parametrize("workload", ALGEBRA_WORKLOADS, ids=lambda workload: workload.__name__)
def test_it_equals_eager(fuse, workload):
    check_case(workload)
