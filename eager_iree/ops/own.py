"""The ops that are this package's own. Importing must register nothing, so they are defined on first use."""

import torch

from .ctc import define_paths
from .distributions import define_running_total
from .linalg.exponential import define_series
from .optimizers import define_steps
from .recurrent import define_layers


def define_own_ops() -> tuple[torch.library.Library, ...]:
    """Each is defined once, however often this is called."""
    return define_running_total(), define_paths(), define_layers(), define_steps(), define_series()
