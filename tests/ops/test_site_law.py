"""Categorical layers and spins against enumeration, in every sampler."""

import oracle
import pytest
import torch
from oracle import FALSE_ALARM, Z_LIMIT, Enumeration, Model, random_model, random_state, z_score

from fastrbm import ops

CHAINS = 8_000
# kinds, columns, categories
MODELS = {
    "categorical visibles": ("CB", (2, 2), 3),
    "300 categories": ("CB", (1, 1), 300),
    "categorical hiddens": ("SCB", (1, 2, 1), 3),
    "beside a gaussian": ("GC", (1, 1), 4),
    "spins": ("SSB", (2, 2, 1), 0),
    "spins beside a gaussian": ("SG", (2, 1), 0),
}
each_model = pytest.mark.parametrize("name", MODELS)


def example(name):
    kinds, sizes, q = MODELS[name]
    model = random_model(kinds, sizes, scaled=True, q=q, spread=0.5 if "G" in kinds else 1.0)
    # Each of 300 categories needs its share of the chains.
    return model, oracle.random_layers(kinds, sizes, q=q), CHAINS * (4 if q == 300 else 1)


def weakened(model):
    return Model([0.6 * weight for weight in model.weights], model.layers)


@each_model
def test_chains_follow_the_exact_law_after_two_sweeps(backend, name):
    model, _, chains = example(name)
    start = random_state(model)
    samples = ops.gibbs([x.expand(chains, -1) for x in start], *model, steps=2)
    assert [x.dtype for x in samples] == [x.dtype for x in start]
    exact, wrong = Enumeration(model), Enumeration(weakened(model))
    assert exact.p_value(samples, exact.law_after(start, 2)) > FALSE_ALARM
    assert wrong.p_value(samples, wrong.law_after(start, 2)) < FALSE_ALARM


@pytest.mark.parametrize(
    ("name", "clamped"),
    # The clamp holds each layer's second column.
    [(name, x) for name in MODELS for x in (False, True) if not x or max(MODELS[name][1]) > 1],
)
def test_the_mean_weight_is_the_ratio_of_z(backend, name, clamped):
    model, base, chains = example(name)
    start, betas = random_state(model), [0, 0.25, 0.625, 1]
    clamp = [(torch.arange(n) == 1) & clamped for n in model.sizes]
    first, last = (Enumeration(oracle.tempered(model, base, b), start, clamp) for b in (0, 1))
    options = {"base": base, "betas": betas, "clamp": clamp if clamped else None}
    _, log_weights = ops.anneal([x.expand(chains, -1) for x in start], *model, **options)
    weights = (log_weights - last.log_z + first.log_z).exp()
    assert z_score(weights, 1).abs() < Z_LIMIT < z_score(weights, 1.15).abs()


@each_model
def test_tempering_keeps_the_law_of_each_rung_and_swaps_as_it_should(backend, name):
    (model, base, chains), betas = example(name), [0.125, 1]
    rungs = [Enumeration(oracle.tempered(model, base, beta)) for beta in betas]
    # A Gaussian layer's samples lie on the nodes, which is exact enough for its neighbours.
    start = list(map(torch.stack, zip(*(x.sample(chains) for x in rungs), strict=True)))
    result = ops.tempered_gibbs(start, *model, base=base, betas=betas)
    for i, rung in enumerate(rungs):
        assert rung.p_value([x[i] for x in result.state]) > FALSE_ALARM
        assert rungs[1 - i].p_value([x[i] for x in result.state]) < FALSE_ALARM
    assert z_score(result.accepted[0], rungs[0].swap_rate(rungs[1])).abs() < Z_LIMIT


def test_a_category_of_no_mass_is_never_drawn_and_every_other_is(backend):
    bias = torch.zeros(300).index_fill(0, torch.tensor([0, 17, 256, 299]), -torch.inf)
    layers = ops.Categorical(bias), ops.Bernoulli(0.0)
    start, weight = (
        torch.ones(2000, 3, dtype=torch.uint8),
        torch.zeros(900, 1, dtype=torch.bfloat16),
    )
    drawn = ops.gibbs((start, None), [weight], layers)[0]
    assert drawn.unique().tolist() == bias.isfinite().nonzero().flatten().tolist()
