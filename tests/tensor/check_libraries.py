"""Wrapped tensors with torchao and ONNX. It needs the extra `libraries`, and is collected only when named."""

import io

import onnx
import onnx.numpy_helper
import torch
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import eager_iree

from ..semantics.runner import check_case


def test_a_model_that_torchao_has_quantised():
    def case(put):
        model = nn.Sequential(nn.Linear(64, 32))
        quantize_(model, Int8WeightOnlyConfig())
        x = put(torch.randn(2, 64))
        moved = type(put(model)[0].weight.qdata) is type(x)
        return moved, model(x), eager_iree.unwrap(model)(torch.ones(2, 64))

    check_case(case)


def test_the_legacy_onnx_export():
    def case(put):
        scale, file = put(torch.arange(2.0)), io.BytesIO()

        class Scaled(nn.Linear):
            def forward(self, x):
                return super().forward(x) * scale

        torch.onnx.export(put(Scaled(3, 2)), (put(torch.ones(2, 3)),), file, dynamo=False)
        graph = onnx.load_from_string(file.getvalue()).graph
        constants = [node.attribute[0].t for node in graph.node if node.op_type == "Constant"]
        return [onnx.numpy_helper.to_array(x).tolist() for x in (*graph.initializer, *constants)]

    check_case(case)
    with eager_iree.enable():
        check_case(case)
