"""The models that are benchmarked. Each is ordinary code that knows nothing of its device."""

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
    multiplies the batch, or the prompt and the number of generated tokens.
    """

    name: str
    group: str
    build: Callable[[Move, Move, int], Step]


def _pretrained(kind: Any, name: str, move: Move, compile: Move) -> Any:
    model = move(kind.from_pretrained(name, dtype=torch.float32).eval())
    model.forward = compile(model.forward)
    return model


def _minilm(move: Move, compile: Move, scale: int) -> Step:
    model = _pretrained(transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2", move, compile)
    tokens = torch.randint(1000, 30000, (4 * scale, 64))
    mask = (torch.arange(64) < torch.tensor([64, 57, 40, 61]).repeat(scale)[:, None]).long()
    tokens, mask = move(tokens), move(mask)
    return torch.no_grad()(lambda: model(tokens, attention_mask=mask).last_hidden_state)


def _classifier(name: str) -> Callable[[Move, Move, int], Step]:
    def build(move: Move, compile: Move, scale: int) -> Step:
        model = _pretrained(transformers.AutoModelForImageClassification, name, move, compile)
        images = move(torch.randn(scale, 3, 224, 224))
        return torch.no_grad()(lambda: model(images).logits)

    return build


def _generator(name: str) -> Callable[[Move, Move, int], Step]:
    """Each call's prompt is as long as the last call's whole text, so every token meets a length that is new.

    A call with `again` repeats the last one instead. The difference in time is the cost of new lengths.
    """

    def build(move: Move, compile: Move, scale: int) -> Step:
        model = _pretrained(transformers.AutoModelForCausalLM, name, move, compile)
        text = transformers.AutoTokenizer.from_pretrained(name)(_TEXT, return_tensors="pt").input_ids
        new = _NEW_TOKENS * scale
        settings = {"min_new_tokens": new, "max_new_tokens": new, "do_sample": False, "pad_token_id": 0}
        length = 4 * scale - new

        def step(again: bool = False) -> torch.Tensor:
            nonlocal length
            length += 0 if again else new
            prompt = text[:, torch.arange(length) % text.shape[1]]
            return model.generate(move(prompt), attention_mask=move(torch.ones_like(prompt)), **settings)

        return step

    return build


def _training(model: nn.Module, inputs: torch.Tensor, targets: torch.Tensor, move: Move, compile: Move) -> Step:
    model, inputs, targets = move(model), move(inputs), move(targets)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    loss_of = compile(lambda: F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten()))
    update = compile(optimizer.step)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        update()
        return loss.detach()

    return step


def _transformer_training(move: Move, compile: Move, scale: int) -> Step:
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, 0.0, "gelu", batch_first=True) for _ in range(4)]
    model = nn.Sequential(nn.Embedding(2000, 256), *layers, nn.Linear(256, 2000))
    return _training(model, torch.randint(2000, (8 * scale, 64)), torch.randint(2000, (8 * scale, 64)), move, compile)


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


WORKLOADS = {
    "minilm": Workload("MiniLM, 4×64 tokens", "encoder", _minilm),
    "resnet": Workload("ResNet-50, one image", "encoder", _classifier("microsoft/resnet-50")),
    "vit": Workload("ViT-base, one image", "encoder", _classifier("google/vit-base-patch16-224")),
    "gpt2": Workload("GPT-2, 16 new tokens", "generation", _generator("openai-community/gpt2")),
    "smollm": Workload("SmolLM2-135M, 16 new tokens", "generation", _generator("HuggingFaceTB/SmolLM2-135M-Instruct")),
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
