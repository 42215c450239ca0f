"""Annealing against exact ratios of Z. Each assertion has a false-alarm rate of about 1e-6."""

import math

import pytest
import torch
from oracle import (
    Z_LIMIT,
    Enumeration,
    assert_identical,
    key,
    random_layers,
    random_model,
    random_state,
    shifted,
    tempered,
    z_score,
)

from fastrbm import ops

CHAINS = 20_000
SIZES = {"BB": (3, 2), "BBBB": (2, 1, 2, 1), "GB": (2, 2), "BG": (2, 1), "GGB": (1, 1, 2)}
SIZES |= {"DD": (1, 1), "RR": (1, 1)}


def path(kinds, sizes):
    """A base near enough to its model that the weights have light tails, as the z-test needs."""
    model = random_model(kinds, sizes, scaled=True)
    model.weights[:] = [0.5 * weight for weight in model.weights]
    base = [
        ops.Bernoulli(layer.bias - 0.4)
        if isinstance(layer, ops.Bernoulli)
        else shifted(layer, 0.2, 1.15)
        for layer in model.layers
    ]
    return model, base


def assert_unbiased(state, log_weights, first, last):
    weights = (log_weights - (last.log_z - first.log_z)).exp()
    assert abs(z_score(weights, 1)) < Z_LIMIT
    assert abs(z_score(weights, math.exp(0.08))) > Z_LIMIT
    # The weighted chains are samples at the last temperature.
    for x, points in zip(state, last.state, strict=True):
        mean = (last.law * points.sum(-1)).sum()
        assert abs(z_score(weights * x.sum(-1), mean)) < Z_LIMIT


@pytest.mark.parametrize("betas", [[0, 1], [0, 0.3, 1], [0, 0.1, 0.5, 0.6, 1]], ids=len)
@pytest.mark.parametrize("kinds", SIZES)
def test_the_mean_weight_is_the_ratio_of_z_from_any_start(backend, kinds, betas):
    model, base = path(kinds, SIZES[kinds])
    start = [x.expand(CHAINS, -1) for x in random_state(model)]
    result = ops.anneal(start, *model, base=base, betas=betas)
    assert_unbiased(*result, Enumeration(tempered(model, base, 0)), Enumeration(model))


@pytest.mark.parametrize("betas", [[1, 0.6, 0], [0.2, 0.9, 0.6]], ids=["reversed", "partial"])
@pytest.mark.parametrize("kinds", SIZES)
def test_any_schedule_is_unbiased_from_exact_samples(backend, kinds, betas):
    model, base = path(kinds, SIZES[kinds])
    first, last = (Enumeration(tempered(model, base, betas[i])) for i in (0, -1))
    result = ops.anneal(first.sample(CHAINS), *model, base=base, betas=betas)
    assert_unbiased(*result, first, last)


@pytest.mark.parametrize("fractional", [False, True], ids=["binary", "fractional"])
@pytest.mark.parametrize("kinds", ["BB", "GG", "GBB"])
def test_with_a_clamp_z_sums_over_the_free_units(backend, kinds, fractional):
    model, base = path(kinds, [2] * len(kinds))
    start = random_state(model, fractional=fractional)
    clamp = [torch.tensor([True, False])] * len(kinds)
    first, last = (Enumeration(tempered(model, base, beta), start, clamp) for beta in (0, 1))
    chains = [x.expand(CHAINS, -1) for x in start]
    result = ops.anneal(chains, *model, base=base, betas=[0, 0.4, 1], clamp=clamp)
    assert_unbiased(*result, first, last)


def test_with_everything_held_the_weight_is_the_change_in_energy(backend):
    model, base = path("GGBB", (2, 3, 2, 2))
    start = random_state(model, fractional=True)
    clamp = [torch.ones(size, dtype=torch.bool) for size in model.sizes]
    state, log_weight = ops.anneal(start, *model, base=base, betas=[0.1, 0.5, 0.8], clamp=clamp)
    first, last = (Enumeration(tempered(model, base, beta), start, clamp) for beta in (0.1, 0.8))
    assert_identical(state, start)
    assert log_weight.item() == pytest.approx(last.log_z - first.log_z, abs=1e-5)


def test_each_row_estimates_the_ratio_for_its_own_parameters(backend):
    model, base = path("BB", (3, 2))
    biases = torch.tensor([[0.0, 0.0], [1.0, -0.5]]) + model.layers[1].bias
    layers = [model.layers[0], ops.Bernoulli(biases)]
    state, log_weights = ops.anneal(
        [torch.zeros(CHAINS, 2, 3), None], model.weights, layers, base=base, betas=[0, 0.5, 1]
    )
    first = Enumeration(tempered(model, base, 0))
    for row, bias in enumerate(biases):
        last = Enumeration(model._replace(layers=[layers[0], ops.Bernoulli(bias)]))
        assert_unbiased([x[:, row] for x in state], log_weights[:, row], first, last)


@pytest.mark.parametrize("kinds", ["BB", "GB", "BG", "GGBB"])
def test_a_resumed_run_equals_one_call(backend, kinds):
    sizes = (70, 33, 9, 65)[: len(kinds)]
    model, base = random_model(kinds, sizes, scaled=True), random_layers(kinds, sizes)
    start, betas = random_state(model, 11), torch.linspace(0, 1, 9)
    whole = ops.anneal(start, *model, base=base, betas=betas, key=key(7, 5))
    state, so_far = ops.anneal(start, *model, base=base, betas=betas[:4], key=key(7, 5))
    state, total = ops.anneal(
        state, *model, base=base, betas=betas[3:], key=key(7, 8), log_weights=so_far
    )
    assert_identical(state, whole[0])
    torch.testing.assert_close(total, whole[1], rtol=0, atol=1e-12)


def test_standing_still_at_one_is_gibbs_sampling_with_no_weight(backend):
    model, base = path("BBB", (9, 5, 4))
    start = random_state(model, 20)
    state, log_weights = ops.anneal(start, *model, base=base, betas=[1, 1, 1], key=key())
    assert_identical(state, ops.gibbs(start, *model, steps=2, key=key()))
    assert_identical(log_weights, torch.zeros(20, dtype=torch.float64))
