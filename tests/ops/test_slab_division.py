"""The CPU divides few chains, many chains and large models in three ways, which must agree."""

import math

import pytest
import torch
from layouts import among_junk, transposed
from oracle import assert_identical, key
from slab_oracle import Model
from test_slab_draws import assert_sweep
from torch.testing import assert_close

import fastrbm
from fastrbm import ops

# rows, visibles, hiddens
WAYS = {"few": (7, 150, 131), "many": (40, 150, 131), "large": (390, 2100, 500)}
each_way = pytest.mark.parametrize("way", WAYS)


def chains(way, layout=torch.clone):
    rows, *sizes = WAYS[way]
    weight, modulation = (
        torch.randn(sizes) / 3 / math.sqrt(sum(sizes)),
        torch.rand(sizes) / sum(sizes),
    )
    vectors = 1 + torch.rand(sizes[0]), torch.randn(rows, sizes[1]), torch.randn(sizes[1])
    return torch.randn(rows, sizes[0]), Model.of(layout(weight), *vectors, layout(modulation))


@each_way
@pytest.mark.parametrize("layout", [torch.clone, transposed])
def test_each_draw_is_right(way, layout, set_threads):
    set_threads(3)
    start, model = chains(way, layout)
    options = {"beta": torch.rand(len(start)), "clamp": torch.rand_like(start) < 0.3}
    # Among this many words, the usual key has one whose radius float32 rounds to zero.
    result = ops.spike_slab_gibbs(start, *model, key=key(2), **options)
    assert_sweep(start, result, model, key(2), **options)


@each_way
def test_annealing_resumes_and_weighs_as_float64_does(way, set_threads):
    (start, model), betas = chains(way), torch.tensor([0.5, 0.75, 1])
    state, first = ops.spike_slab_anneal(start, *model, betas=betas[:2], key=key())
    with fastrbm.backend("reference"):
        exact = ops.spike_slab_anneal(start.double(), *model.double(), betas=betas[:2], key=key())
    assert_close(first, exact[1], rtol=1e-5, atol=1e-4)
    state, second = ops.spike_slab_anneal(state[0], *model, betas=betas[1:], key=key(offset=1))
    set_threads(3)
    whole = ops.spike_slab_anneal(start, *model, betas=betas, key=key())
    assert_identical(whole[0], state)
    assert_close(whole[1], first + second, rtol=0, atol=1e-10)


@each_way
@pytest.mark.parametrize("layout", [torch.clone, transposed, among_junk])
def test_a_bad_modulation_is_found_in_any_corner(way, layout):
    start, model = chains(way, layout)
    model = model.having(spike_bias=-math.inf)
    modulation, start = model.units.modulation, start[:40]
    for place, value in [((0, -1), -1e-30), ((-1, 0), math.inf), ((-1, -1), math.nan)]:
        modulation[place] = value
        with pytest.raises(ValueError, match=r"units.modulation must be finite and not negative"):
            ops.spike_slab_gibbs(start, *model)
        modulation[place] = -0.0
    assert ops.spike_slab_gibbs(start, *model)[1].sum() == 0
