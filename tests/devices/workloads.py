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


def whisper_from_audio(put):
    """Its front end, and its architecture made small."""
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 97, "d_model": 32, "max_source_positions": 50, "max_target_positions": 16}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 48}
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
    config = transformers.WhisperConfig(**sizes, **tokens, begin_suppress_tokens=None)
    filters = torch.tensor(transformers.WhisperFeatureExtractor().mel_filters, dtype=torch.float32)
    model = put(transformers.WhisperForConditionalGeneration(config).eval())
    audio, window, filters, prompt = put(
        (torch.randn(2, 16000), torch.hann_window(400), filters, torch.randint(97, (2, 3)))
    )
    power = torch.stft(audio, 400, 160, window=window, return_complex=True)[..., :-1].abs() ** 2
    levels = (filters.T @ power).clamp(min=1e-10).log10()
    features = (torch.maximum(levels, levels.max() - 8) + 4) / 4
    with torch.no_grad():
        return features, model(features, decoder_input_ids=prompt).logits


class _RotaryBlock(nn.Module):
    """Llama's, with positions as complex numbers."""

    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(32) for _ in range(2))
        self.mix, self.out, self.up, self.down = (
            nn.Linear(*n, False) for n in ((32, 96), (32, 32), (32, 96), (48, 32))
        )
        self.register_buffer("angles", torch.outer(torch.arange(9.0), 10000 ** -torch.arange(0, 1, 0.25)))

    def forward(self, x):
        turns = torch.polar(torch.ones_like(self.angles), self.angles)[:, None]
        q, k, v = self.mix(self.norms[0](x)).unflatten(-1, (3, 4, 8)).unbind(2)
        q, k = (torch.view_as_real(torch.view_as_complex(y.unflatten(-1, (4, 2))) * turns).flatten(3) for y in (q, k))
        attended = F.scaled_dot_product_attention(*(y.transpose(1, 2) for y in (q, k, v)), is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, value = self.up(self.norms[1](x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


def rotary_training(put):
    model, data = put(_RotaryBlock()), put((torch.randn(2, 9, 32), torch.randint(32, (2, 9))))
    return _train(model, torch.optim.SGD(model.parameters(), 0.1), *data)


def gaussian_fit(put):
    data, mean, root, floor = put((torch.randn(50, 5) @ torch.randn(5, 5), torch.zeros(5), torch.eye(5), torch.eye(5)))
    optimizer, losses = torch.optim.SGD([mean.requires_grad_(), root.requires_grad_()], 0.05), []
    for _ in range(3):
        optimizer.zero_grad()
        fitted = torch.distributions.MultivariateNormal(mean, root @ root.T + floor)
        losses.append(-fitted.log_prob(data).mean())
        losses[-1].backward()
        optimizer.step()
    return (
        torch.stack(losses).detach(),
        fitted.precision_matrix.detach(),
        fitted.entropy().detach(),
        fitted.sample((3,)),
    )


SMALL_WORKLOADS = [gpt2_generation, mlp_training, transformer_training]
ALGEBRA_WORKLOADS = [whisper_from_audio, rotary_training, gaussian_fit]
