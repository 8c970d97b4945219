"""Per-op latency beside eager PyTorch: `python -m eager_iree bench`."""
