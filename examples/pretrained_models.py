"""Runs unmodified pretrained models on an IREE device in strict mode, and compares each with PyTorch.

python examples/pretrained_models.py [--device vulkan] [--fuse] [NAME ...]

The models come from the Hugging Face hub, about 2 GB in all. The exit status is 1 if a model gives
other tokens than PyTorch, logits that differ by more than rounding, or needs a kernel after its fourth token.
"""

import argparse
import sys
from typing import Any

import torch
import transformers

import eager_iree

NEW_TOKENS = 16
# The largest difference in a logit, as a share of the largest logit.
TOLERANCE = 1e-4
STORY = "The lighthouse keeper opened the door and"
SAMPLING = {"do_sample": True, "top_k": 50, "top_p": 0.9, "temperature": 0.8}

# The checkpoint, its Auto class, the prompt or the shape of a random input, and how to generate.
RUNS: dict[str, tuple[str, str, Any, dict[str, Any] | None]] = {
    "distilgpt2": ("distilbert/distilgpt2", "CausalLM", STORY, {}),
    "distilgpt2-sampling": ("distilbert/distilgpt2", "CausalLM", STORY, SAMPLING),
    "t5-small": ("google-t5/t5-small", "Seq2SeqLM", f"translate English to German: {STORY} left.", {"num_beams": 3}),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "CausalLM", STORY, {}),
    "whisper-tiny": ("openai/whisper-tiny", "SpeechSeq2Seq", (1, 30 * 16000), {"language": "en"}),
    "resnet-50": ("microsoft/resnet-50", "ImageClassification", (1, 3, 224, 224), None),
    "vit": ("google/vit-base-patch16-224", "ImageClassification", (1, 3, 224, 224), None),
}


def kernels_so_far() -> int:
    eager_iree.synchronize()
    stats = eager_iree.stats()
    return stats.compiles + stats.disk_hits


def log_mel(audio: torch.Tensor) -> torch.Tensor:
    """Whisper's front end. Its feature extractor would take the audio to NumPy."""
    filters = torch.tensor(transformers.WhisperFeatureExtractor().mel_filters, dtype=torch.float32)
    power = torch.stft(audio, 400, 160, window=torch.hann_window(400), return_complex=True)[..., :-1].abs() ** 2
    levels = (filters.T @ power).clamp(min=1e-10).log10()
    return (torch.maximum(levels, levels.max() - 8) + 4) / 4


def predict(model: Any, inputs: Any, settings: dict[str, Any] | None) -> tuple[list[Any], torch.Tensor, int]:
    """The tokens or classes, the logits, and how many kernels were first needed after the fourth token."""
    torch.manual_seed(0)
    if "input_features" in inputs:
        inputs = {"input_features": log_mel(inputs["input_features"])}
    if settings is None:
        logits = eager_iree.unwrap(model(**inputs).logits)
        return logits.argmax(-1).tolist(), logits, 0
    counts = []

    def count_kernels(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        counts.append(kernels_so_far())
        return scores

    output = model.generate(
        **inputs,
        **settings,
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        logits_processor=transformers.LogitsProcessorList([count_kernels]),
        return_dict_in_generate=True,
        output_logits=True,
    )
    return output.sequences.tolist(), torch.stack(eager_iree.unwrap(output.logits)), counts[-1] - counts[3]


def compare(name: str, device: str | None) -> bool:
    checkpoint, kind, prompt, settings = RUNS[name]
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(checkpoint, dtype=torch.float32).eval()
    if isinstance(prompt, str):
        inputs = transformers.AutoTokenizer.from_pretrained(checkpoint)(prompt, return_tensors="pt")
    else:
        inputs = {model.main_input_name: torch.randn(prompt, generator=torch.Generator().manual_seed(0))}
    expected, reference, _ = predict(model, inputs, settings)
    eager_iree.reset_stats()
    actual, logits, late = predict(eager_iree.wrap(model, device), eager_iree.wrap(inputs, device), settings)
    error = float((logits - reference).abs().max() / reference.abs().max())
    same = "same" if actual == expected else "DIFFERENT"
    print(f"{name:<20} {same:>10} {error:>12.1e} {kernels_so_far():>12} {late:>15}", flush=True)
    return actual == expected and error < TOLERANCE and not late


def main() -> None:
    parser = argparse.ArgumentParser(description="Compares pretrained models on an IREE device with PyTorch.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(RUNS)} (default: all)")
    parser.add_argument("--device", help="cpu (the default), vulkan or cuda")
    parser.add_argument("--fuse", action="store_true", help="defer ops and fuse them")
    args = parser.parse_args()
    if unknown := set(args.names) - set(RUNS):
        parser.error(f"unknown model {min(unknown)!r}: choose from {', '.join(RUNS)}")

    transformers.utils.logging.disable_progress_bar()
    transformers.utils.logging.set_verbosity_error()
    print(f"{'model':<20} {'prediction':>10} {'logit error':>12} {'new kernels':>12} {'after 4 tokens':>15}")
    try:
        with torch.no_grad(), eager_iree.options(strict=True, fuse=args.fuse or None):
            passed = [compare(name, args.device) for name in args.names or RUNS]
    except eager_iree.DeviceUnavailableError as error:
        parser.exit(1, f"error: {error}\n")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
