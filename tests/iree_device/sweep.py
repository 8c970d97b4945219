"""The conformance sweep's trial, on `eager_iree.device()` rather than on wrapped tensors."""

from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

import eager_iree
from eager_iree.accelerator import random

from ..conformance.judge import Trial


class DeviceTrial(Trial):
    """The device has a random stream of its own, so an entry that draws is compared in all but its values."""

    def _placer(self, device):
        self._device = eager_iree.device(device)
        return lambda tensor: tensor.to(self._device)

    def _launch(self, case, valid):
        with mock.patch.object(random, "_advance", wraps=random._advance) as advance:
            actual = super()._launch(self._moved(case), valid)
        self._values &= not advance.called
        return actual

    def _worker(self, case):
        return super()._worker(self._moved(case))

    def _moved(self, case):
        """Where a sample names the CPU as the device of its result, this names the device."""
        x, args, kwargs = case.arguments
        if str(kwargs.get("device")) == "cpu":
            kwargs = kwargs | {"device": self._device}
        args = tuple(self._device if isinstance(a, str | torch.device) and str(a) == "cpu" else a for a in args)
        return case._replace(arguments=(x, args, kwargs))

    def _difference(self, case, actual, expected):
        """The device refuses sparse tensors, and errors name it."""
        has_sparse = any(torch.is_tensor(x) and x.layout is not torch.strided for x in tree_leaves(case.arguments))
        if isinstance(actual, Exception) and (has_sparse or "holds only dense" in str(actual)):
            self.reasons["sparse"] = "the device has no sparse tensors"
            return None
        if isinstance(actual, Exception) and type(actual) is type(expected):
            actual = type(actual)(str(actual).replace(str(self._device), "cpu").replace("torch.iree.", "torch."))
        return super()._difference(case, actual, expected)
