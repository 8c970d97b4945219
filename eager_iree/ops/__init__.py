"""How each ATen op runs: one module of rules per family, all registered in `registry`."""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

# Ops that draw from PyTorch's generator. The fills do not read their target.
RANDOM_FILLS = frozenset("bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ random_ uniform_".split())
RANDOM = RANDOM_FILLS | frozenset(
    "bernoulli binomial multinomial normal poisson rand rand_like randint randint_like randn randn_like "
    "randperm rrelu_with_noise rrelu_with_noise_ _sample_dirichlet _standard_gamma".split()
)

# Views whose schema does not say so, and ops whose schema does although they are not strided views.
VIEWS = frozenset(("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"))
NOT_STRIDED_VIEWS = frozenset(("_nested_view_from_buffer", "_nested_view_from_jagged", "_sparse_broadcast_to"))
