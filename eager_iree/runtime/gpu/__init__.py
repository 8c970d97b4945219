"""Vulkan and CUDA devices."""
