import copy

import pytest
import torch

import eager_iree
from tests.semantics.runner import CASES, check_case

from .workloads import ALGEBRA_WORKLOADS, SMALL_WORKLOADS, load_minilm


@pytest.mark.parametrize("workload", SMALL_WORKLOADS, ids=lambda workload: workload.__name__)
def test_model_equals_eager(gpu, fuse, workload):
    check_case(workload, gpu)
    assert eager_iree.stats().launches > 50


@pytest.mark.parametrize("workload", ALGEBRA_WORKLOADS, ids=lambda workload: workload.__name__)
def test_complex_numbers_transforms_and_solvers(gpu, workload):
    check_case(workload, gpu)


@pytest.mark.parametrize("name", CASES)
def test_semantic_case_agrees_with_eager(gpu, fuse, name):
    check_case(CASES[name], gpu)


@torch.no_grad()
def test_minilm_is_as_exact_as_eager_and_moves_only_inputs_outputs_and_flags(gpu, fuse):
    model, inputs = load_minilm()
    eager = model(**inputs).last_hidden_state
    exact = copy.deepcopy(model).double()(**inputs).last_hidden_state
    eager_iree.wrap(model, gpu)

    def forward():
        return eager_iree.unwrap(model(**eager_iree.wrap(inputs, gpu)).last_hidden_state)

    forward()
    eager_iree.reset_stats()
    output, stats = forward(), eager_iree.stats()
    # Six layers of float32 rounding take eager itself about 1e-5 from the exact result.
    assert (output - exact).norm() <= 2 * (eager - exact).norm()
    # Three embeddings each check their indices, and the model asks whether its mask hides anything.
    assert 0 <= stats.bytes_to_host - output.nbytes <= 32
    # The model builds a few tiny plain tensors of its own, which are operands too. A weight's row is 1,536 bytes.
    assert 0 <= stats.bytes_to_device - sum(tensor.nbytes for tensor in inputs.values()) <= 256
    assert stats.compiles == stats.disk_hits == 0
