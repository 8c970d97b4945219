"""Embeds sentences with MiniLM on an IREE device, and compares the result with PyTorch's.

python examples/embed_sentences.py [--device vulkan] [--fuse] ["A sentence." ...]
"""

import argparse
import copy
import time

import torch
from transformers import AutoModel, AutoTokenizer
from transformers.utils import logging

import eager_iree

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The compiler turns each op into a kernel.",
    "Every operation is compiled to machine code before it runs.",
    "A heron stood in the shallows all morning, waiting for fish.",
    "The bird hunts by the river.",
]


def embed(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """Ordinary PyTorch: the mean of each sentence's tokens, at unit length."""
    tokens = model(**batch).last_hidden_state
    mask = batch["attention_mask"].unsqueeze(-1)
    return torch.nn.functional.normalize((tokens * mask).sum(1) / mask.sum(1), dim=1)


def timed(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> tuple[torch.Tensor, float]:
    start = time.perf_counter()
    return eager_iree.unwrap(embed(model, batch)), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description="Embeds sentences with MiniLM on an IREE device.")
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--device", help="cpu (the default), vulkan or cuda")
    parser.add_argument("--fuse", action="store_true", help="defer ops and fuse them")
    args = parser.parse_args()

    logging.disable_progress_bar()
    batch = AutoTokenizer.from_pretrained(MODEL)(args.sentences, padding=True, truncation=True, return_tensors="pt")
    plain = AutoModel.from_pretrained(MODEL).eval()
    try:
        model, inputs = eager_iree.wrap((copy.deepcopy(plain), batch), args.device)
    except eager_iree.DeviceUnavailableError as error:
        parser.exit(1, f"error: {error}\n")

    eager_iree.reset_stats()
    with torch.no_grad(), eager_iree.options(strict=True, fuse=args.fuse or None):
        embeddings, first = timed(model, inputs)
        stats = eager_iree.stats()
        warm = min(timed(model, inputs)[1] for _ in range(10))
        expected, eager = min((timed(plain, batch) for _ in range(10)), key=lambda run: run[1])

    print("Cosine similarity of each sentence to each:")
    for sentence, row in zip(args.sentences, (embeddings @ embeddings.T).tolist()):
        print(" ", *(f"{value:5.2f}" for value in row), f" {sentence}")
    print(f"\nLargest difference from PyTorch: {(embeddings - expected).abs().max():.1e}")
    print(f"First run: {first:.2f} s. Warm: {warm * 1e3:.1f} ms on IREE, {eager * 1e3:.1f} ms in PyTorch.")
    print(f"\nThe first run's stats:\n{stats}")


if __name__ == "__main__":
    main()
