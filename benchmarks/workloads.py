"""The models that are benchmarked. Each is ordinary code that knows nothing of its device."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import small_programs as small
import torch
import torch.nn.functional as F
import transformers
from torch import nn

transformers.utils.logging.disable_progress_bar()
transformers.utils.logging.set_verbosity_error()

Move = Callable[[Any], Any]
Step = Callable[..., torch.Tensor]
Network = tuple[nn.Module, tuple[torch.Tensor, ...]]


_NEW_TOKENS = 16
_TEXT = (
    "The history of the printing press begins in the fifteenth century, when a goldsmith in Mainz learned to cast "
    "letters from metal. Within fifty years there were presses in more than two hundred towns, and books that had "
    "taken a scribe a year could be made in a week. "
)
# GPT-2 has 1,024 positions, and two calls come before the timed ones.
MOST_ROUNDS = 1024 // _NEW_TOKENS - 3


class Workload(NamedTuple):
    """`build(move, compile, scale)` gives a function that runs once and returns what a user would read.

    `move` puts a module or tensor on the device, `compile` may replace a forward function, and `scale`
    multiplies the batch, or the prompt and the number of generated tokens. A workload that is one forward pass in
    float32 also has its `network` at a scale, for the engines that export it. One in bfloat16 names its `twin` in
    float32, which tells its rounding from a fault.
    """

    name: str
    group: str
    build: Callable[[Move, Move, int], Step]
    network: Callable[[int], Network] | None = None
    twin: str | None = None


class _FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(*inputs)[0]


def _inference(name: str, network: Callable[[int], Network], twin: str | None = None) -> Workload:
    dtype = torch.bfloat16 if twin else torch.float32

    def build(move: Move, compile: Move, scale: int) -> Step:
        module, inputs = network(scale)
        module, moved = compile(move(module.to(dtype))), [move(x) for x in inputs]
        return torch.no_grad()(lambda: module(*moved))

    return Workload(name, "bfloat16", build, twin=twin) if twin else Workload(name, "encoder", build, network)


def _minilm(*lengths: int) -> Callable[[int], Network]:
    """A batch of sentences of these lengths, padded to the longest."""

    def network(scale: int) -> Network:
        model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", dtype=torch.float32)
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths).repeat(scale)[:, None]).long()
        return _FirstOutput(model).eval(), (torch.randint(1000, 30000, mask.shape), mask)

    return network


def _classifier(source: str | transformers.PretrainedConfig) -> Callable[[int], Network]:
    """A pretrained model by its name, or a new one by its configuration."""

    def network(scale: int) -> Network:
        kind = transformers.AutoModelForImageClassification
        model = kind.from_pretrained(source, dtype=torch.float32) if isinstance(source, str) else _settled(source)
        return _FirstOutput(model).eval(), (torch.randn(scale, 3, 224, 224),)

    return network


def _settled(config: transformers.PretrainedConfig) -> nn.Module:
    """Random weights, with batch norms that have seen a batch: without that, activations dwindle to nothing."""
    model = transformers.AutoModelForImageClassification.from_config(config)
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    if norms:
        for norm in norms:
            norm.momentum = 1.0
        with torch.no_grad():
            model.train()(torch.randn(1, 3, 224, 224))
    return model


def _generator(name: str, dtype: torch.dtype = torch.float32) -> Callable[[Move, Move, int], Step]:
    """Each call's prompt is as long as the last call's whole text, so every token meets a length that is new.

    A call with `again` repeats the last one instead. The difference in time is the cost of new lengths.
    One with `scores` gives those of one decoding step after a fixed prompt.
    """

    def build(move: Move, compile: Move, scale: int) -> Step:
        model = move(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval())
        model.forward = compile(model.forward)
        text = transformers.AutoTokenizer.from_pretrained(name)(_TEXT, return_tensors="pt").input_ids
        new = _NEW_TOKENS * scale
        settings = {"min_new_tokens": new, "max_new_tokens": new, "do_sample": False, "pad_token_id": 0}
        length = 4 * scale - new

        def step(again: bool = False, scores: bool = False) -> torch.Tensor:
            nonlocal length
            if scores:
                with torch.no_grad():
                    cache = model(move(text[:, :-1]), use_cache=True).past_key_values
                    return model(move(text[:, -1:]), past_key_values=cache).logits
            length += 0 if again else new
            prompt = text[:, torch.arange(length) % text.shape[1]]
            return model.generate(move(prompt), attention_mask=move(torch.ones_like(prompt)), **settings)

        return step

    return build


def _training(
    model: nn.Module, inputs: torch.Tensor, targets: torch.Tensor, move: Move, compile: Move, autocast: bool = False
) -> Step:
    model, inputs, targets = move(model), move(inputs), move(targets)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    loss_of = compile(lambda: F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten()))
    update = compile(optimizer.step)
    if autocast:
        loss_of = torch.autocast(inputs.device.type, torch.bfloat16)(loss_of)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        update()
        return loss.detach()

    return step


def _transformer_training(move: Move, compile: Move, scale: int, autocast: bool = False) -> Step:
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, 0.0, "gelu", batch_first=True) for _ in range(4)]
    model = nn.Sequential(nn.Embedding(2000, 256), *layers, nn.Linear(256, 2000))
    inputs, targets = torch.randint(2000, (2, 8 * scale, 64))
    return _training(model, inputs, targets, move, compile, autocast)


def _mlp_training(move: Move, compile: Move, scale: int) -> Step:
    model = nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))
    return _training(model, torch.randn(128 * scale, 784), torch.randint(10, (128 * scale,)), move, compile)


def _small_training(
    layers: Callable[[], list[nn.Module]], batch: int, *sample: int
) -> Callable[[Move, Move, int], Step]:
    """A classifier into ten classes."""

    def build(move: Move, compile: Move, scale: int) -> Step:
        inputs, targets = torch.randn(batch * scale, *sample), torch.randint(10, (batch * scale,))
        return _training(nn.Sequential(*layers()), inputs, targets, move, compile)

    return build


_SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MOBILENET = transformers.MobileNetV2Config(num_labels=1000)
_CONVNEXT = transformers.ConvNextConfig(num_labels=1000, layer_scale_init_value=0.1)

WORKLOADS = {
    "minilm-12": _inference("MiniLM, 12 tokens", _minilm(12)),
    "minilm-256": _inference("MiniLM, 256 tokens", _minilm(256)),
    "minilm": _inference("MiniLM, 4×64 tokens", _minilm(64, 57, 40, 61)),
    "resnet": _inference("ResNet-50, one image", _classifier("microsoft/resnet-50")),
    "mobilenet": _inference("MobileNetV2, one image", _classifier(_MOBILENET)),
    "convnext": _inference("ConvNeXt-tiny, one image", _classifier(_CONVNEXT)),
    "vit": _inference("ViT-base, one image", _classifier("google/vit-base-patch16-224")),
    "gpt2": Workload("GPT-2, 16 new tokens", "generation", _generator("openai-community/gpt2")),
    "smollm": Workload("SmolLM2-135M, 16 new tokens", "generation", _generator(_SMOLLM)),
    "smollm-bf16": Workload(
        "SmolLM2-135M in bfloat16, 16 new tokens", "generation", _generator(_SMOLLM, torch.bfloat16), twin="smollm"
    ),
    "minilm-bf16": _inference("MiniLM in bfloat16, 4×64 tokens", _minilm(64, 57, 40, 61), twin="minilm"),
    "autocast": Workload(
        "Transformer training step, autocast",
        "bfloat16",
        functools.partial(_transformer_training, autocast=True),
        twin="transformer",
    ),
    "transformer": Workload("Transformer training step", "training", _transformer_training),
    "mlp": Workload("MLP training step", "training", _mlp_training),
    "small-mlp": Workload("Small MLP training step", "small", _small_training(small.mlp, 32, 20)),
    "lstm": Workload("LSTM training step, 20 time steps", "small", _small_training(small.lstm, 16, 20, 16)),
    "gru": Workload("GRU training step, 20 time steps", "small", _small_training(small.gru, 16, 20, 16)),
    "small-cnn": Workload("Small CNN training step", "small", _small_training(small.cnn, 8, 1, 16, 16)),
    "small-transformer": Workload(
        "Small transformer training step", "small", _small_training(small.transformer, 4, 16, 32)
    ),
    "policy": Workload("Policy network, 100 rows one by one", "small", small.policy),
    "ode": Workload("ODE, 50 Runge-Kutta steps", "small", small.ode),
}
