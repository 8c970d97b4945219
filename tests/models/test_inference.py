"""Forward passes of small random models."""

import copy

import pytest
import torch
import transformers
from torch import nn

import eager_iree

LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
PADDING = torch.arange(7) >= torch.tensor([[7], [4]])


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1], num_labels=5)
    return transformers.ResNetForImageClassification(config), {"pixel_values": torch.randn(2, 3, 32, 32)}


def vit():
    config = transformers.ViTConfig(image_size=32, patch_size=8, num_labels=5, initializer_range=0.2, **LAYERS)
    inputs = {"pixel_values": torch.randn(2, 3, 32, 48), "interpolate_pos_encoding": True}
    return transformers.ViTForImageClassification(config), inputs


def deberta():
    relative = {"relative_attention": True, "position_buckets": 4, "pos_att_type": ["p2c", "c2p"]}
    config = transformers.DebertaV2Config(vocab_size=96, initializer_range=0.2, **relative, **LAYERS)
    inputs = {"input_ids": torch.randint(96, (2, 7)), "attention_mask": (~PADDING).long()}
    return transformers.DebertaV2Model(config), inputs


def lstm():
    return nn.LSTM(6, 8, num_layers=2, bidirectional=True, batch_first=True), {"input": torch.randn(3, 5, 6)}


def gru():
    return nn.GRU(6, 8), {"input": torch.randn(5, 3, 6)}


def encoder_layer():
    layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True)
    return layer, {"src": torch.randn(2, 7, 32), "src_key_padding_mask": PADDING}


def self_attention():
    x = torch.randn(2, 7, 32)
    inputs = {"query": x, "key": x, "value": x, "attn_mask": torch.ones(7, 7, dtype=torch.bool).triu(1)}
    return nn.MultiheadAttention(32, 4, batch_first=True), inputs


def _tensors(output):
    return output.to_tuple() if hasattr(output, "to_tuple") else output


@pytest.mark.parametrize("build", [resnet, vit, deberta, lstm, gru, encoder_layer, self_attention])
def test_forward_matches_eager(fuse, build):
    plain, inputs = build()
    model, wrapped = eager_iree.wrap((copy.deepcopy(plain.eval()), inputs))
    with torch.no_grad():
        actual, expected = _tensors(model(**wrapped)), _tensors(plain(**inputs))
    torch.testing.assert_close(eager_iree.unwrap(actual), expected, rtol=1e-4, atol=1e-5)
    assert eager_iree.stats().launches
