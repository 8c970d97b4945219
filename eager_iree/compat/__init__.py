"""Every private name of PyTorch and IREE that this package uses, so that a new release is checked in one place."""
