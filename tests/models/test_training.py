"""Ten training steps follow eager's seeded losses."""

import copy

import pytest
import torch
from torch import nn

import eager_iree

STEPS = 10


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(20, 32), nn.Parameter(torch.randn(8, 32))
        layer = nn.TransformerEncoderLayer(32, 4, 48, dropout=0.1, activation="gelu", batch_first=True)
        self.layers, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(32, 20)

    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        return self.head(self.layers(self.tokens(ids) + self.positions, mask, is_causal=True)).flatten(0, 1)


class Tagger(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.lstm, self.head = nn.LSTM(6, 8, 2, bias=bias, dropout=0.2, bidirectional=True), nn.Linear(16, 5)

    def forward(self, x):
        output, (hidden, cell) = self.lstm(x)
        return self.head(output + torch.cat([hidden[0], cell[-1]], 1)).flatten(0, 1)


def transformer():
    ids = torch.randint(20, (4, 9))
    return LanguageModel(), ids[:, :-1], ids[:, 1:].flatten(), lambda p: torch.optim.AdamW(p, lr=3e-3)


def _momentum(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=1e-3)


def convolutional():
    first = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.AvgPool2d(2)
    model = nn.Sequential(*first, *second, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 5))
    return model, torch.randn(6, 3, 12, 12), torch.randint(5, (6,)), _momentum


def lstm(bias=True):
    return Tagger(bias), torch.randn(4, 3, 6), torch.randint(5, (12,)), _momentum


def lstm_without_bias():
    return lstm(bias=False)


def _train(model, inputs, targets, make_optimizer):
    torch.manual_seed(1)
    optimizer, losses = make_optimizer(model.parameters()), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), targets)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses), dict(model.named_buffers())


@pytest.mark.parametrize("build", [transformer, convolutional, lstm, lstm_without_bias])
def test_training_follows_eagers_losses(fuse, build):
    *plain, make_optimizer = build()
    actual = _train(*eager_iree.wrap(copy.deepcopy(plain)), make_optimizer)
    expected = _train(*plain, make_optimizer)
    assert isinstance(actual[0], eager_iree.TorchMLIRTensor)
    torch.testing.assert_close(eager_iree.unwrap(actual), expected, rtol=1e-4, atol=1e-5)
    assert expected[0][-1] < expected[0][0]
