"""Models on the upstream lowering, in strict mode."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import eager_iree
from eager_iree import unwrap, wrap
from tests.devices.workloads import minilm
from tests.models.test_inference import resnet


def test_minilm_equals_eager_and_lockstep_finds_nothing(upstream):
    expected = minilm(lambda x: x)
    torch.testing.assert_close(unwrap(minilm(lambda x: wrap(x, upstream))), expected, rtol=1e-4, atol=1e-4)
    with eager_iree.lockstep() as report:
        minilm(lambda x: wrap(x, upstream))
    assert not report.mismatches and report.checked > 60, report


def test_a_resnet_equals_eager(upstream):
    model, inputs = resnet()
    with torch.no_grad():
        expected = model.eval()(**inputs).logits
        torch.testing.assert_close(unwrap(wrap(model, upstream)(**wrap(inputs, upstream)).logits), expected)


def test_distilgpt2_generates_eagers_tokens_and_stops_compiling(upstream):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    prompt = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")("The compiler", return_tensors="pt")
    settings = {"do_sample": False, "pad_token_id": 0}
    expected = model.generate(**prompt, max_new_tokens=12, min_new_tokens=12, **settings)
    model, prompt = wrap((model, dict(prompt)), upstream)
    model.generate(**prompt, max_new_tokens=8, min_new_tokens=8, **settings)
    eager_iree.reset_stats()
    assert torch.equal(unwrap(model.generate(**prompt, max_new_tokens=12, min_new_tokens=12, **settings)), expected)
    assert eager_iree.stats().compiles + eager_iree.stats().disk_hits == 0


def mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))


def transformer_layer():
    return nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)


@pytest.mark.parametrize("make", [mlp, transformer_layer])
def test_training_follows_eagers_losses(make, upstream):
    def train(model, x, y):
        optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
        for _ in range(4):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x).flatten(0, 1), y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    plain = make(), torch.randn(2, 4, 8), torch.randint(8, (8,))
    found = train(*wrap(copy.deepcopy(plain), upstream))
    assert found == pytest.approx(train(*plain), rel=1e-4) and found[-1] < found[0]
