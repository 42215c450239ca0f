"""Spike-and-slab chains against enumeration. Each assertion has a false-alarm rate of about 1e-6.

Samples of the exact law must keep it, so a few sweeps are enough.
"""

import math

import pytest
import torch
from oracle import FALSE_ALARM, Z_LIMIT, z_score
from slab_oracle import Enumeration, normality, random_model, slab_noise

from fastrbm import ops

CHAINS = 8000

each_form = pytest.mark.parametrize("modulated", [False, True], ids=["plain", "modulated"])


@each_form
def test_sweeps_keep_the_exact_law(backend, modulated):
    model = random_model(3, 2, modulated=modulated)
    exact = Enumeration(model)
    state = ops.spike_slab_gibbs(exact.sample(CHAINS), *model, steps=2)
    assert exact.p_value(*state) > FALSE_ALARM
    assert Enumeration(model.tempered(0.8)).p_value(*state) < FALSE_ALARM


def test_each_row_keeps_the_law_of_its_own_beta_bias_and_clamp(backend):
    model, values = random_model(3, 2, rows=(2,)), torch.tensor([1.5, -0.7, 1.0])
    beta, clamp = torch.tensor([0.5, 0.9]), torch.tensor([[0, 0, 0], [1, 0, 0]]).bool()

    def law(beta, bias, held):
        return Enumeration(model.having(spike_bias=bias).tempered(beta), held, values)

    rows = list(zip(beta, model.units.spike_bias, clamp, strict=True))
    start = torch.stack([law(*row).sample(CHAINS // 2) for row in rows], 1)
    state = ops.spike_slab_gibbs(start, *model, steps=2, beta=beta, clamp=clamp)
    for index, (own, other) in enumerate([rows, rows[::-1]]):
        samples = [x[:, index] for x in state]
        assert law(*own).p_value(*samples) > FALSE_ALARM
        assert law(other[0], *own[1:]).p_value(*samples) < FALSE_ALARM


def test_slabs_are_normal_about_their_field_where_they_spike_and_about_zero_elsewhere(backend):
    model, start = random_model(3, 4), torch.tensor([1.5, -2.0, 1.0])
    _, spike, slab = ops.spike_slab_gibbs(start.expand(CHAINS // 2, -1), *model)
    assert normality(slab_noise(start, spike, slab, model)) > FALSE_ALARM
    assert normality(slab_noise(start, torch.ones(4), slab, model)) < FALSE_ALARM


def test_chains_reach_the_exact_law_from_one_point():
    model = random_model(2, 2, norm=0.6)
    start, exact = torch.full((CHAINS // 4, 2), 3.0), Enumeration(model)
    assert exact.p_value(*ops.spike_slab_gibbs(start, *model, steps=15)) > FALSE_ALARM
    assert exact.p_value(*ops.spike_slab_gibbs(start, *model)) < FALSE_ALARM


def assert_unbiased(state, log_weights, first, last):
    weights = (log_weights - (last.log_z - first.log_z)).exp()
    assert abs(z_score(weights, 1)) < Z_LIMIT
    assert abs(z_score(weights, math.exp(0.04))) > Z_LIMIT
    # The weighted chains are samples at the last temperature.
    for x, means in zip(state, (last.means, last.spikes), strict=False):
        assert abs(z_score(weights * x[:, 0], last.law @ means[:, 0])) < Z_LIMIT


@pytest.mark.parametrize(
    ("betas", "modulated"),
    [([0, 1], True), ([0, 0.3, 1], False), ([0, 0.1, 0.5, 0.6, 1], True), ([1, 0.6, 0], False)],
    ids=str,
)
def test_the_mean_weight_is_the_ratio_of_z(backend, betas, modulated):
    # Weak couplings give the weights light tails, as the z-test needs.
    model = random_model(2, 2, modulated=modulated, norm=0.35)
    first, last = Enumeration(model.tempered(betas[0])), Enumeration(model.tempered(betas[-1]))
    result = ops.spike_slab_anneal(first.sample(CHAINS), *model, betas=betas)
    assert_unbiased(*result, first, last)


def test_after_two_zeros_any_start_will_do_and_a_resumed_run_is_unbiased():
    model, start = random_model(2, 2, norm=0.35), torch.full((5 * CHAINS, 2), 9.0)
    state, log_weights = ops.spike_slab_anneal(start, *model, betas=[0, 0, 0.5])
    result = ops.spike_slab_anneal(state[0], *model, betas=[0.5, 1], log_weights=log_weights)
    assert_unbiased(*result, Enumeration(model.tempered(0)), Enumeration(model))
