import pytest
import torch

import eager_iree
from eager_iree import CompileError, explain
from tests.tools.support import mlp


def test_the_mlp_at_each_stage():
    explanation = explain(mlp(), torch.randn(32, 784))
    marks = {"raw": "torch.aten.mm", "torch": "torch.aten.mm", "linalg": "linalg.matmul", "tosa": "tosa.matmul"}
    marks |= {"stablehlo": "stablehlo.dot", "bufferized": "memref<32x784xf32>"}
    marks |= {"flow": "flow.dispatch", "executable": "llvm.func"}
    assert list(explanation.stages) == list(marks)
    for stage, text in explanation.stages.items():
        assert marks[stage] in text and (len(text) < 30_000 or stage == "executable") and text in str(explanation)
        assert ("torch.aten" in text) == (stage in ("raw", "torch"))
    assert "tensor<" not in explanation.stages["bufferized"] and eager_iree.stats().launches == 0


@pytest.mark.parametrize("op", ["aten.linear", torch.ops.aten.addmm.default, "torch.aten._log_softmax"])
def test_legal_ops_are_kept_whole(op):
    model, x = eager_iree.wrap((mlp(), torch.randn(32, 784)))
    name = "torch.aten." + str(op).removesuffix(".default").rpartition(".")[2]
    assert name not in explain(model, x).stages["torch"]
    stages = explain(model, x, backend_legal_ops=[op]).stages
    assert name in stages["torch"] and "linalg.matmul" in stages["linalg"]


def test_large_constants_stay_out_of_the_text():
    table = torch.randn(300, 300)
    assert len(explain(lambda x, scale: x @ table * scale, torch.ones(1, 300), scale=2).stages["raw"]) < 2000


def test_a_stage_that_fails_leaves_the_others():
    explanation = explain(lambda x: x.kthvalue(2)[0], torch.ones(3))
    with pytest.raises(CompileError, match=r"aten\.kthvalue"):
        explanation.stages["tosa"]
    assert "tm_tensor.topk" in explanation.stages["linalg"] and "failed in tosa lowering" in str(explanation)


def test_an_unknown_legal_op_is_refused():
    with pytest.raises(ValueError, match="not an op"):
        explain(torch.relu, torch.ones(1), backend_legal_ops=["aten.no_such_op"])
