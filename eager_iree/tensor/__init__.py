"""The tensor subclass, and moving tensors and modules to and from a device."""
