"""Random ops keep eager's stream for a seed, and take nothing but the noise from the host."""

import pytest
import torch
import torch.nn.functional as F

import eager_iree

from ..backends.numpy_backend import NumpyBackend
from ..support import assert_matches_eager, with_gradients

NUMPY = NumpyBackend()
CALLS = {
    "rrelu_eval": with_gradients(lambda x: F.rrelu(x - 0.5)),
    "rrelu": with_gradients(lambda x: F.rrelu(x - 0.5, training=True)),
    "rrelu_in_place": lambda x: F.rrelu((x - 0.5).contiguous(), training=True, inplace=True),
    "rrelu_of_positives": lambda x: F.rrelu(x + 1, training=True),
    "normal": lambda x: torch.normal(x, x[0]),
    "normal_mean": lambda x: torch.normal(x, 2.0),
    "normal_std": lambda x: torch.normal(0.1, x),
    "normal_out": lambda x: torch.normal(x, x, out=x.new_empty(0)),
    "bernoulli": torch.bernoulli,
    "bernoulli_out": lambda x: torch.bernoulli(x, out=x.new_empty(0, dtype=torch.bool)),
    "bernoulli_in_place": lambda x: torch.empty_like(x, dtype=torch.int32).bernoulli_(x[0]),
    "multinomial": lambda x: x.multinomial(1),
    "multinomial_distinct": lambda x: x[0].multinomial(2),
    "multinomial_replaced": lambda x: x.multinomial(50, True),
    "multinomial_out": lambda x: torch.multinomial(x, 2, out=x.new_empty(0, dtype=torch.int64)),
    "own_generator": lambda x: x.multinomial(2, generator=torch.Generator().manual_seed(5)),
}


def _then_more_noise(call):
    return lambda x: (call(x), torch.rand(2))


@pytest.mark.parametrize("name", CALLS)
def test_draws_are_eagers(name):
    assert_matches_eager(_then_more_noise(CALLS[name]), torch.rand(20, 7).t())
    assert eager_iree.stats().launches
    assert set(eager_iree.stats().random_draws) <= {
        f"aten.{op}_.default" for op in ("uniform", "normal", "exponential")
    }


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("name", CALLS)
def test_draws_in_other_dtypes(name, dtype):
    assert_matches_eager(_then_more_noise(CALLS[name]), torch.rand(7, 20).to(dtype), device=NUMPY)


def test_many_classes_are_totalled_as_in_eager():
    assert_matches_eager(lambda x: x.multinomial(200, True), torch.rand(100_000))


@pytest.mark.parametrize(
    "call, values",
    [
        (lambda x: torch.normal(x, x), [1.0, -1.0]),
        (lambda x: torch.normal(0.0, x), [1.0, torch.nan]),
        (lambda x: torch.normal(x, -1.0), [1.0]),
        (lambda x: torch.normal(x, x[:2]), [1.0, 1.0, 1.0]),
        (torch.bernoulli, [0.5, 1.5]),
        (torch.bernoulli, [0, 1]),
        (lambda x: x.multinomial(1), [0.0, 0.0]),
        (lambda x: x.multinomial(2, True), [1.0, -0.5]),
        (lambda x: x.multinomial(1), [1.0, torch.inf]),
        (lambda x: x.multinomial(3), [1.0, 1.0]),
        (lambda x: F.rrelu(x, 0.5, 0.1, True), [-1.0]),
    ],
)
def test_bad_parameters_raise_pytorchs_error(call, values):
    with pytest.raises(RuntimeError) as expected:
        call(torch.tensor(values))
    with pytest.raises(RuntimeError) as found:
        call(eager_iree.wrap(torch.tensor(values), NUMPY))
    assert str(found.value) == str(expected.value)


@pytest.mark.filterwarnings("ignore::eager_iree.FallbackWarning")
@pytest.mark.parametrize("call", [torch.poisson, torch._standard_gamma, lambda x: torch.binomial(x * 9, x)])
def test_rejection_samplers_are_counted_fallbacks(call):
    x = torch.rand(9)
    with pytest.raises(eager_iree.UnsupportedOpError):
        call(eager_iree.wrap(x))
    with eager_iree.options(strict=False):
        assert_matches_eager(call, x)
    assert sum(eager_iree.stats().fallbacks.values()) == 1


@pytest.mark.parametrize("p", [0.0, 0.1, 0.9, 1.0])
def test_masks_follow_eagers_stream_from_any_place_in_it(p):
    def run(*targets):
        drawn = [(torch.rand(skipped), x.bernoulli_(p).clone()) for skipped in (0, 621) for x in targets]
        return drawn, torch.get_rng_state()

    targets = [torch.empty(size) for size in (1, 313, 5000)]
    assert_matches_eager(run, *targets, torch.empty(7, 90).t())


def test_fused_dropout_is_one_launch():
    x = eager_iree.wrap(torch.randn(40, 50))
    with eager_iree.options(fuse=True):
        eager_iree.unwrap(F.dropout(x, 0.1))
    assert eager_iree.stats().launches == 1
