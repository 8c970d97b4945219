"""Text generation with small random models: eager's tokens and logits, and no compiles once under way."""

import copy

import pytest
import torch
import transformers

import eager_iree

TOKENS = {"vocab_size": 96, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
NEW_TOKENS = 14


def _prompts():
    ids = torch.randint(2, 96, (2, 5))
    return {"input_ids": ids, "attention_mask": torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])}


def gpt2():
    config = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=4, n_positions=64, initializer_range=0.2, **TOKENS)
    return transformers.GPT2LMHeadModel(config), _prompts()


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, initializer_range=0.2, **sizes, **TOKENS)
    return transformers.LlamaForCausalLM(config), _prompts()


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(decoder_start_token_id=0, **sizes, **TOKENS | {"eos_token_id": 1})
    return transformers.T5ForConditionalGeneration(config), _prompts()


def whisper():
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 48}
    config = transformers.WhisperConfig(
        **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
        **TOKENS | {"eos_token_id": 2},
        d_model=32,
        num_mel_bins=8,
        max_source_positions=20,
        decoder_start_token_id=1,
        begin_suppress_tokens=[3],
        init_std=0.2,
    )
    return transformers.WhisperForConditionalGeneration(config), {"input_features": torch.randn(1, 8, 40)}


class KernelsPerToken(transformers.LogitsProcessor):
    """Notes how many kernels have been compiled, or read from the disk cache, before each token."""

    def __init__(self):
        self.counts = []

    def __call__(self, ids, scores):
        eager_iree.synchronize()
        stats = eager_iree.stats()
        self.counts.append(stats.compiles + stats.disk_hits)
        return scores


@pytest.mark.parametrize(
    ("build", "settings"),
    [
        pytest.param(gpt2, {}, id="gpt2-greedy"),
        pytest.param(gpt2, {"do_sample": True, "top_k": 20, "top_p": 0.9, "temperature": 0.8}, id="gpt2-sampling"),
        pytest.param(llama, {"repetition_penalty": 1.2}, id="llama-greedy"),
        pytest.param(t5, {"num_beams": 3, "min_new_tokens": NEW_TOKENS}, id="t5-beams"),
        pytest.param(whisper, {"min_new_tokens": NEW_TOKENS}, id="whisper-greedy"),
    ],
)
def test_generation_gives_eagers_tokens(fuse, build, settings):
    plain, inputs = build()
    model, wrapped = eager_iree.wrap((copy.deepcopy(plain.eval()), inputs))
    settings = settings | {"max_new_tokens": NEW_TOKENS, "return_dict_in_generate": True, "output_logits": True}
    torch.manual_seed(1)
    expected = plain.generate(**inputs, **settings)
    torch.manual_seed(1)
    kernels = KernelsPerToken()
    actual = model.generate(**wrapped, **settings, logits_processor=transformers.LogitsProcessorList([kernels]))

    assert actual.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(eager_iree.unwrap(actual.logits), expected.logits, rtol=1e-4, atol=1e-4)
    assert isinstance(actual.logits[-1], eager_iree.TorchMLIRTensor)
    assert len(kernels.counts) == NEW_TOKENS
    assert kernels.counts[-1] == kernels.counts[3], f"kernels before each token: {kernels.counts}"
