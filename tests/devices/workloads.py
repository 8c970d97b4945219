"""Models to run on every device. Each is `run(put)`, where `put` moves a tensor or a module."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def load_minilm():
    transformers = pytest.importorskip("transformers")
    try:
        model, tokenizer = (
            kind.from_pretrained(MINILM) for kind in (transformers.AutoModel, transformers.AutoTokenizer)
        )
    except OSError as error:
        pytest.skip(f"MiniLM cannot be downloaded: {error}")
    return model.eval(), dict(tokenizer(["A cat sat here.", "Yes"], padding=True, return_tensors="pt"))


def minilm(put):
    model, inputs = put(load_minilm())
    with torch.no_grad():
        return model(**inputs).last_hidden_state


def gpt2_generation(put):
    """distilgpt2's architecture, made small. Kernels are the same for any size."""
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 211, "n_positions": 32, "n_embd": 48, "n_layer": 2, "n_head": 4}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.2)
    model, prompt = put((transformers.GPT2LMHeadModel(config).eval(), torch.randint(1, 211, (1, 6))))
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(prompt, attention_mask=torch.ones_like(prompt), pad_token_id=0, **options)
    return result.sequences, result.logits


def _train(model, optimizer, inputs, labels):
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(F.cross_entropy(model(inputs).flatten(0, -2), labels.flatten()))
        losses[-1].backward()
        optimizer.step()
    return [loss.detach() for loss in losses], [parameter.detach() for parameter in model.parameters()]


def mlp_training(put):
    model = put(nn.Sequential(nn.Linear(20, 70), nn.ReLU(), nn.Dropout(0.1), nn.Linear(70, 10)))
    data = put((torch.randn(33, 20), torch.randint(10, (33,))))
    return _train(model, torch.optim.AdamW(model.parameters(), 1e-3), *data)


def transformer_training(put):
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, activation="gelu", batch_first=True)
    model = put(nn.Sequential(nn.Embedding(50, 32), layer, nn.Linear(32, 50)))
    data = put((torch.randint(50, (3, 9)), torch.randint(50, (3, 9))))
    return _train(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), *data)


SMALL_WORKLOADS = [gpt2_generation, mlp_training, transformer_training]
