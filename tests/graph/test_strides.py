import random

import torch

from eager_iree.core import strides as st


def _random_view(rng, x):
    for _ in range(rng.randint(1, 3)):
        dim = rng.randrange(x.dim())
        step = rng.choice(["permute", "slice", "flatten", "expand"])
        if step == "permute":
            x = x.permute(rng.sample(range(x.dim()), x.dim()))
        elif step == "slice":
            x = x[(slice(None),) * dim + (slice(rng.randrange(x.shape[dim]), None, rng.randint(1, 2)),)]
        elif step == "expand":
            x = x.unsqueeze(dim).expand(*x.shape[:dim], 2, *x.shape[dim:])
        elif x.is_contiguous():
            x = x.flatten(dim)
    return x


def test_restride_picks_the_same_elements_or_declines():
    rng, carried = random.Random(0), 0
    for _ in range(500):
        shape = tuple(rng.randint(1, 5) for _ in range(3))
        strides = rng.choice([st.dense(shape), tuple(rng.randint(0, 30) for _ in shape)])
        memory = torch.arange(400)
        dense = memory.as_strided(shape, strides).clone(memory_format=torch.contiguous_format)
        view = _random_view(rng, dense)
        found = st.restride(shape, st.dense(shape), strides, (tuple(view.shape), view.stride(), view.storage_offset()))
        if found is not None:
            carried += 1
            assert torch.equal(memory.as_strided(view.shape, found[1], found[0]), view)
    assert carried > 400


def test_a_transposed_matrix_cannot_be_flattened():
    assert st.reshaped((2, 3), (1, 2), (6,)) is None
    assert st.reshaped((2, 6), (1, 2), (2, 2, 3)) == (1, 6, 2)
