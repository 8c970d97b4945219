"""The schedules of Vulkan and CUDA."""
