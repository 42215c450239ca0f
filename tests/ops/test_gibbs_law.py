"""Gibbs chains against enumeration. Each assertion has a false-alarm rate of 1e-6."""

import pytest
import torch
from oracle import (
    FALSE_ALARM,
    Z_LIMIT,
    Enumeration,
    Model,
    assert_identical,
    random_model,
    random_state,
    z_score,
)

from fastrbm import ops

CHAINS = 20_000
MODELS = {
    "two layers": ("BB", (3, 2), False),
    "three layers": ("BBB", (2, 2, 1), False),
    "four layers": ("BBBB", (2, 1, 2, 1), False),
    "scales": ("BBBB", (1, 2, 1, 2), True),
    "gaussian visibles": ("GB", (2, 2), True),
    "gaussian hiddens": ("BG", (2, 2), True),
    "both gaussian": ("GG", (2, 1), True),
    "drelu hiddens": ("BD", (2, 2), True),
    "relu hiddens": ("BR", (3, 2), False),
    "deep gaussian": ("GBBG", (1, 1, 2, 1), True),
}


def chains(start, count=CHAINS):
    return [x.expand(count, -1) for x in start]


def slightly_wrong(model):
    return Model([1.2 * weight for weight in model.weights], model.layers)


@pytest.mark.parametrize("name", MODELS)
def test_chains_follow_the_exact_law_after_a_few_sweeps(backend, name):
    kinds, sizes, scaled = MODELS[name]
    model = random_model(kinds, sizes, scaled=scaled)
    start = random_state(model, fractional=True)
    samples = ops.gibbs(chains(start), *model, steps=3)
    exact, wrong = Enumeration(model), Enumeration(slightly_wrong(model))
    assert exact.p_value(samples, exact.law_after(start, 3)) > FALSE_ALARM
    assert wrong.p_value(samples, wrong.law_after(start, 3)) < FALSE_ALARM


def test_one_sweep_starts_from_the_given_probabilities(backend):
    model = random_model("BBB", (2, 2, 1), spread=1.5)
    start = [torch.tensor([0.3, 0.6]), torch.zeros(2), torch.tensor([0.4])]
    samples, exact = ops.gibbs(chains(start), *model), Enumeration(model)
    assert exact.p_value(samples, exact.law_after(start, 1)) > FALSE_ALARM
    assert exact.p_value(samples, exact.law_after([x.round() for x in start], 1)) < FALSE_ALARM


@pytest.mark.parametrize("name", ["two layers", "gaussian visibles"])
def test_long_chains_reach_the_model_distribution(backend, name):
    kinds, sizes, scaled = MODELS[name]
    model = random_model(kinds, sizes, scaled=scaled)
    samples = ops.gibbs(chains(random_state(model)), *model, steps=15)
    assert Enumeration(model).p_value(samples) > FALSE_ALARM
    assert Enumeration(slightly_wrong(model)).p_value(samples) < FALSE_ALARM


@pytest.mark.parametrize("fractional", [False, True], ids=["binary", "fractional"])
@pytest.mark.parametrize(
    ("kinds", "held"),
    [
        ("BB", [[1, 0, 1, 0], [0, 0]]),
        ("BB", [[0, 0, 0], [1, 0, 1]]),
        ("GBBB", [[1, 0], [0, 1], [1, 0], [1, 0]]),
        ("BG", [[0, 0, 1], [1, 0]]),
    ],
    ids=["even", "odd", "every layer", "odd gaussian"],
)
def test_clamped_chains_follow_the_exact_conditional(backend, kinds, held, fractional):
    model = random_model(kinds, [len(mask) for mask in held], scaled=True)
    clamp = [torch.tensor(mask, dtype=torch.bool) if any(mask) else None for mask in held]
    start = random_state(model, fractional=fractional)
    samples = ops.gibbs(chains(start), *model, steps=3, clamp=clamp)
    for x, given, mask in zip(samples, chains(start), clamp, strict=True):
        if mask is not None:
            assert_identical(x[:, mask], given[:, mask])
    exact = Enumeration(model, start, clamp)
    wrong = Enumeration(model.map(lambda x: 1.1 * x), start, clamp)
    assert exact.p_value(samples, exact.law_after(start, 3)) > FALSE_ALARM
    assert wrong.p_value(samples, wrong.law_after(start, 3)) < FALSE_ALARM


@pytest.mark.parametrize("kinds", ["BB", "GB", "BG"])
def test_each_row_follows_its_own_parameters_and_clamp(backend, kinds):
    model = random_model(kinds, (2, 2), scaled=True, rows=(2,))
    start, held = random_state(model), torch.tensor([[False, False], [True, False]])
    state = [x.expand(CHAINS // 2, 2, -1) for x in start]
    samples = ops.gibbs(state, *model, steps=3, clamp=[held, None])
    weight, *parameters = model.tensors()
    for row in range(2):
        own, other = (
            Enumeration(
                model.holding([weight, *(x[i] for x in parameters)]), start, [held[row], None]
            )
            for i in (row, 1 - row)
        )
        drawn = [x[:, row] for x in samples]
        assert own.p_value(drawn, own.law_after(start, 3)) > FALSE_ALARM
        assert other.p_value(drawn, other.law_after(start, 3)) < FALSE_ALARM


def test_visibles_given_the_hiddens_have_the_stated_mean_and_variance(backend):
    mean, variance = torch.tensor([0.0, -3.0, 50.0]), torch.tensor([0.01, 0.5, 100.0])
    weight, hidden = torch.randn(3, 2), torch.ones(2)
    layers = ops.Gaussian(mean, variance, scale=1 / variance), ops.Bernoulli(0.0)
    state = torch.zeros(60_000, 3), hidden
    visible, _ = ops.gibbs(state, [weight], layers, clamp=[None, torch.tensor(True)])
    noise = (visible - mean - weight @ hidden) / variance.sqrt()
    for power, moment in [(1, 0), (2, 1), (3, 0), (4, 3)]:
        assert z_score(noise**power, moment).abs().max() < Z_LIMIT
    assert z_score(noise**2, 1.06).abs().min() > Z_LIMIT
