"""A small job for the tests to record: `script.py BATCH LENGTH [DEVICE]`."""

import sys

import torch

import eager_iree


def job(batch, length, device=None):
    """The result on the device, and eager's."""
    x = torch.randn(batch, length)
    return eager_iree.unwrap((eager_iree.wrap(x, device).neg().relu()).sum(1)), x.neg().relu().sum(1)


if __name__ == "__main__":
    torch.testing.assert_close(*job(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:]))
    print(eager_iree.stats().compiles, eager_iree.stats().disk_hits, sum(eager_iree.stats().fallbacks.values()))
