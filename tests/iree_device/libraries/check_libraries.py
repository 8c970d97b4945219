"""Libraries give the CPU's results with only their device argument changed. The models are tiny, and made here.

The default run does not collect this file:

    pip install -e '.[libraries]' && pytest tests/iree_device/libraries/check_libraries.py
"""

import copy

import pytest
import torch
import transformers
from torch import nn

import eager_iree

from ..support import assert_close

WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] a cat dog sat ran".split()
TEXTS = ["a cat sat", "a dog ran a cat"]
TOKENS = torch.arange(32).view(8, 4) % 10


def gpt():
    dropouts = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = transformers.GPT2Config(vocab_size=10, n_embd=16, n_layer=1, n_head=2, initializer_range=0.3, **dropouts)
    config.bos_token_id = config.eos_token_id = None
    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(config)


def both(device, run, **tolerances):
    expected, actual = run(torch.device("cpu")), run(device)
    assert eager_iree.stats().launches
    assert_close(actual, expected, **tolerances)


@pytest.fixture
def bert(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(WORDS), **sizes)).save_pretrained(tmp_path)
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(WORDS)}).save_pretrained(tmp_path)
    return str(tmp_path)


def test_pipeline(device, bert):
    both(device, lambda d: transformers.pipeline("feature-extraction", bert, device=d)(TEXTS[0], return_tensors=True))


def test_sentence_transformers(device, bert):
    from sentence_transformers import SentenceTransformer

    both(device, lambda d: SentenceTransformer(bert, device=str(d)).encode(TEXTS))


def test_generate(device):
    both(device, lambda d: gpt().eval().to(d).generate(TOKENS[:2].to(d), max_new_tokens=4, pad_token_id=0))


def test_trainer_saves_and_resumes(device, tmp_path, monkeypatch):
    def train(place):
        monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", str(place))

        def trainer():
            settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "disable_tqdm": True}
            arguments = transformers.TrainingArguments(tmp_path / place.type, learning_rate=1e-3, **settings)
            return transformers.Trainer(gpt(), arguments, train_dataset=[{"input_ids": x, "labels": x} for x in TOKENS])

        (whole := trainer()).train()
        (resumed := trainer()).train(str(tmp_path / place.type / "checkpoint-2"))
        assert whole.model.device == resumed.model.device == place
        assert_close(resumed.model.lm_head.weight, whole.model.lm_head.weight)
        return whole.model.lm_head.weight

    both(device, train)


def test_peft(device, tmp_path):
    import peft

    def tune(place):
        config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
        model, tokens = peft.get_peft_model(gpt(), config).to(place), TOKENS[:2].to(place)
        model(tokens, labels=tokens).loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        model.save_pretrained(tmp_path / place.type)
        return peft.PeftModel.from_pretrained(gpt().to(place), tmp_path / place.type).merge_and_unload()(tokens).logits

    both(device, tune)


def test_safetensors(device, tmp_path):
    from safetensors.torch import load_file, load_model, save_file, save_model

    model = gpt().to(device)
    save_model(model, tmp_path / "tied")
    blank = gpt().to(device)
    nn.init.zeros_(blank.lm_head.weight)
    load_model(blank, tmp_path / "tied")
    assert_close(blank.state_dict(), gpt().state_dict())
    save_file({"x": TOKENS.to(device)}, tmp_path / "one")
    torch.testing.assert_close(load_file(tmp_path / "one", str(device))["x"], TOKENS.to(device))


def test_diffusers(device):
    from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = UNet2DModel(sample_size=8, layers_per_block=1, norm_num_groups=2, **blocks)

    def paint(place):
        pipeline = DDIMPipeline(copy.deepcopy(unet), DDIMScheduler()).to(place)
        return pipeline(generator=torch.Generator().manual_seed(0), num_inference_steps=2, output_type="np").images

    both(device, paint)


def test_torchao(device):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model, x = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8)), torch.randn(3, 32)
    quantize_(model, Int8WeightOnlyConfig())
    both(device, lambda place: model.to(place)(x.to(place)))
