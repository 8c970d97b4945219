"""From a spec to an IREE module. Nothing here imports torch, and only workers import a compiler."""
