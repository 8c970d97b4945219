"""The device's generator."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import eager_iree
from eager_iree.accelerator import random, threefry

from .support import REPEATS, assert_close

COUNT = 100_000
# The seeds are fixed, so a right generator never fails, and a wrong one is far beyond this.
LEAST_P = 1e-3


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((0xFFFFFFFF,) * 2, (0xFFFFFFFF,) * 2, (0x1CB996FC, 0xBB002BE7)),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefrys_published_answers(key, counter, expected):
    words = [tuple(torch.tensor(pair).int()) for pair in (key, counter, expected)]
    assert threefry.encrypt(threefry.TENSORS, *words[:2]) == words[2]


def test_kernels_compute_the_reference_stream(device):
    seed, first = 0x0123456789ABCDEF, (1 << 32) - 3
    generator = torch.Generator(device).manual_seed(seed)
    generator.set_offset(first)
    expected = random._fill_by_ops(torch.empty(2, 4), "uniform", 0x89ABCDEF - (1 << 32), seed >> 32, first, 0.0, 1.0)
    assert torch.equal(torch.rand(2, 4, device=device, generator=generator).cpu(), expected)
    found = eager_iree.stats()
    assert found.launches == 1 and not found.bytes_to_device and not found.random_draws


@pytest.mark.parametrize(
    ("fill", "distribution", "dtype"),
    [
        (lambda x: x.uniform_(-1, 3), stats.uniform(-1, 4), torch.float32),
        (lambda x: x.normal_(1, 2), stats.norm(1, 2), torch.float32),
        (lambda x: x.normal_(), stats.norm(), torch.float64),
        (lambda x: x.exponential_(2), stats.expon(scale=0.5), torch.float32),
        (lambda x: x.cauchy_(1, 2), stats.cauchy(1, 2), torch.float32),
        (lambda x: x.log_normal_(0, 0.5), stats.lognorm(0.5), torch.float32),
        (lambda x: x.random_(-(2**63), None), stats.uniform(-(2.0**63), 2.0**64), torch.int64),
    ],
)
def test_continuous_distributions(device, fill, distribution, dtype):
    sample = fill(torch.empty(COUNT, dtype=dtype, device=device)).cpu().double().numpy()
    assert stats.kstest(sample, distribution.cdf).pvalue > LEAST_P


@pytest.mark.parametrize(
    ("draw", "probabilities"),
    [
        (lambda d: torch.randint(-2, 3, (COUNT,), device=d) + 2, [0.2] * 5),
        (lambda d: torch.empty(COUNT, device=d).bernoulli_(0.3), [0.7, 0.3]),
        (lambda d: torch.full((COUNT,), 0.1, device=d).bernoulli(), [0.9, 0.1]),
        (lambda d: functional.dropout(torch.ones(COUNT, device=d), 0.2) != 0, [0.2, 0.8]),
        (lambda d: torch.empty(COUNT, device=d).geometric_(0.5).cpu().clamp(max=3) - 1, [0.5, 0.25, 0.25]),
        (lambda d: torch.tensor([1.0, 3, 4], device=d).multinomial(COUNT, True), [1 / 8, 3 / 8, 4 / 8]),
    ],
)
def test_discrete_distributions(device, draw, probabilities):
    counts = draw(device).cpu().long().bincount()
    assert stats.chisquare(counts, np.array(probabilities) * COUNT).pvalue > LEAST_P


def test_neighbours_calls_and_seeds_are_independent(device):
    first, second = (torch.rand(COUNT, device=device).cpu() for _ in range(2))
    torch.manual_seed(1)
    for a, b in ((first[::2], first[1::2]), (first, second), (first, torch.rand(COUNT, device=device).cpu())):
        assert stats.chisquare(((a * 16).long() * 16 + (b * 16).long()).bincount()).pvalue > LEAST_P


def test_permutations_and_bounds(device):
    order = torch.randperm(1000, device=device).cpu()
    assert order.sort()[0].tolist() == list(range(1000)) and stats.spearmanr(order, range(1000)).pvalue > LEAST_P
    assert torch.rand(COUNT, dtype=torch.bfloat16, device=device).cpu().max() < 1


def test_what_controls_the_stream(device, other, fuse):
    def draw(**options):
        return torch.rand(8, **{"device": device} | options).tolist()

    on_cpu, first = torch.get_rng_state(), draw()
    for _ in range(REPEATS):
        torch.manual_seed(0)
        with torch.random.fork_rng(range(torch.iree.device_count()), device_type="iree"):
            assert draw() == first != draw()
        assert draw(generator=torch.Generator(device).manual_seed(0)) == first == draw(device=other)
        state = torch.iree.get_rng_state()
        assert draw() == first
        torch.iree.set_rng_state(state)
        assert draw() == first
    assert torch.equal(torch.get_rng_state(), on_cpu)


def test_wrapped_tensors_keep_eagers_stream(device):
    drawn = torch.rand_like(eager_iree.wrap(torch.empty(4)))
    torch.manual_seed(0)
    assert drawn.tolist() == torch.rand(4).tolist()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_its_dropout(device, reentrant):
    x = torch.ones(COUNT, device=device, requires_grad=True)
    y = checkpoint(functional.dropout, x, use_reentrant=reentrant)
    y.backward(torch.ones_like(y))
    assert_close(x.grad, y)


def test_a_sampler_that_falls_back_follows_the_devices_seed(device):
    def draw():
        return torch.poisson(torch.full((50,), 4.0, device=device)).tolist()

    with eager_iree.options(strict=False), pytest.warns(eager_iree.FallbackWarning):
        first, second = draw(), draw()
        torch.iree.manual_seed(0)
        assert draw() == first != second


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda d: torch.rand(2, device=d, generator=torch.Generator()), "Expected a 'iree' device type"),
        (lambda d: torch.rand(2, generator=torch.Generator(d)), "Expected a 'cpu' device type"),
        (lambda d: torch.empty(2, device=d).normal_(0, -1), "std >= 0"),
        (lambda d: torch.randint(3, 3, (2,), device=d), "'from' to be less than 'to'"),
        (lambda d: torch.empty(1, device=d).expand(2).uniform_(), "more than one element"),
        (lambda d: torch.iree.set_rng_state(torch.get_rng_state()), "wrong size"),
    ],
)
def test_bad_arguments(device, draw, message):
    with pytest.raises(RuntimeError, match=message):
        draw(device)
