"""Tempered chains against enumeration. Each comparison has a false-alarm rate of 1e-6.

Most start from exact samples: a round must leave their law as it is.
"""

from itertools import combinations, pairwise

import pytest
import torch
from oracle import (
    FALSE_ALARM,
    Z_LIMIT,
    Enumeration,
    Model,
    energy,
    is_real,
    random_model,
    random_state,
    shifted,
    tempered,
    z_score,
)
from scipy import stats

import fastrbm
from fastrbm import ops
from fastrbm._backends import philox, reference, swaps

CHAINS, BETAS = 6000, [0.0, 0.4, 1.0]
# The kinds, and for each unit whether it is held.
MODELS = {
    "two layers": ("BB", [[0, 0, 0], [0, 0]]),
    "four layers": ("BBBB", [[0, 0], [0], [0], [0, 0]]),
    "gaussian visibles": ("GB", [[0, 0], [0, 0]]),
    "gaussian hiddens": ("BG", [[0, 0], [0]]),
    "both gaussian": ("GGB", [[0], [0], [0, 0]]),
    "both drelu": ("DD", [[0], [0]]),
    "both relu": ("RR", [[0], [0]]),
    "deep gaussian": ("GBBB", [[0], [0, 0], [0], [0]]),
    "clamped": ("GBBB", [[1, 0], [0, 1], [1, 0], [0]]),
    "clamped odd gaussian": ("BG", [[0, 1, 0], [1, 0]]),
}


def far_base(model):
    """Return layers so unlike the model's that a wrong swap shows."""
    return [
        shifted(layer, -0.8, 2) if is_real(layer) else ops.Bernoulli(0.5 - layer.bias)
        for layer in model.layers
    ]


def exact_rungs(model, state=None, clamp=None):
    return [Enumeration(tempered(model, far_base(model), beta), state, clamp) for beta in BETAS]


def exact_samples(rungs, count):
    return [torch.stack(x) for x in zip(*(rung.sample(count) for rung in rungs), strict=True)]


def named_model(name):
    kinds, held = MODELS[name]
    model = random_model(kinds, [len(mask) for mask in held], scaled=name != "two layers")
    return model, [torch.tensor(mask, dtype=torch.bool) if any(mask) else None for mask in held]


def two_rounds(model, clamp):
    """Return each rung's law, and the result of trying each pair once."""
    rungs = exact_rungs(model, random_state(model, fractional=True), clamp)
    options = {"base": far_base(model), "betas": BETAS, "clamp": clamp, "steps": 2}
    return rungs, ops.tempered_gibbs(exact_samples(rungs, CHAINS), *model, **options)


def least_p_value(rungs, state):
    return min(rung.p_value([x[index] for x in state]) for index, rung in enumerate(rungs))


def largest_correlation(state):
    """Return the largest z-score of a covariance between two rungs, over the layers' sums."""
    sums = torch.stack([x.sum(-1) for x in state], -1)
    centred = sums - sums.mean(1, keepdim=True)
    return max(z_score(x * y, 0).abs().max() for x, y in combinations(centred, 2))


def rates_p_value(rungs, accepted):
    rates = [lower.swap_rate(upper) for lower, upper in pairwise(rungs)]
    return min(
        stats.binomtest(made.sum().item(), len(made), rate).pvalue
        for made, rate in zip(accepted, rates, strict=True)
    )


@pytest.mark.parametrize("name", MODELS)
def test_rungs_keep_their_exact_laws_stay_independent_and_swap_at_the_exact_rate(backend, name):
    rungs, result = two_rounds(*named_model(name))
    assert least_p_value(rungs, result.state) > FALSE_ALARM
    assert largest_correlation(result.state) < Z_LIMIT
    # The rate has a kink in a Gaussian odd unit, which the quadrature cannot follow.
    if "G" not in MODELS[name][0][1::2]:
        assert rates_p_value(rungs, result.accepted) > FALSE_ALARM


@pytest.mark.parametrize("name", ["gaussian visibles", "deep gaussian"])
def test_the_familiar_swap_ratio_is_noticed(monkeypatch, name):
    model, clamp = named_model(name)

    def gain(move, state, after):
        # The gains of a pair add up to (β - β')(E - E').
        return (move.before - after)[..., 0] * energy(state, model).double()

    monkeypatch.setattr(reference._Move, "gain", gain)
    with fastrbm.backend("reference"):
        rungs, result = two_rounds(model, clamp)
    assert least_p_value(rungs, result.state) < FALSE_ALARM


def test_a_valid_rule_that_swaps_less_often_is_noticed(monkeypatch):
    decide = swaps.decide
    monkeypatch.setattr(swaps, "decide", lambda x, *rest: decide(x.clamp(max=0) - 0.1, *rest))
    with fastrbm.backend("reference"):
        rungs, result = two_rounds(*named_model("gaussian visibles"))
    assert least_p_value(rungs, result.state) > FALSE_ALARM
    assert rates_p_value(rungs, result.accepted) < FALSE_ALARM


def test_rungs_that_share_random_numbers_are_noticed(monkeypatch):
    words = philox.words
    monkeypatch.setattr(philox, "words", lambda *given: words(*given)[:1])
    with fastrbm.backend("reference"):
        _, result = two_rounds(*named_model("two layers"))
    assert largest_correlation(result.state) > Z_LIMIT


@pytest.mark.parametrize("kinds", ["BB", "GB"])
def test_each_chain_follows_its_own_parameters_and_clamp(backend, kinds):
    model = random_model(kinds, (2, 2), scaled=True, rows=(2,))
    given, held = random_state(model), torch.tensor([[False, False], [True, False]])
    weight, *parameters = model.tensors()
    laws = [
        exact_rungs(model.holding([weight, *(x[i] for x in parameters)]), given, [held[i], None])
        for i in range(2)
    ]
    starts = [exact_samples(rungs, CHAINS // 2) for rungs in laws]
    start = [torch.stack(x, 2) for x in zip(*starts, strict=True)]
    result = ops.tempered_gibbs(
        start, *model, base=far_base(model), betas=BETAS, steps=2, clamp=[held, None]
    )
    for chain, rungs in enumerate(laws):
        state = [x[:, :, chain] for x in result.state]
        assert least_p_value(rungs, state) > FALSE_ALARM
        assert least_p_value(laws[1 - chain], state) < FALSE_ALARM
        assert rates_p_value(rungs, result.accepted[..., chain]) > FALSE_ALARM


def test_tempering_finds_the_weights_of_two_modes_that_gibbs_cannot_cross(backend):
    # All off and all on, the second e^1.2 times as likely.
    model = Model([torch.full((2, 2), 12.0)], [ops.Bernoulli(torch.full((2,), -11.7))] * 2)
    start, exact = [torch.zeros(600, 2), None], Enumeration(model)
    result = ops.tempered_gibbs(
        [start[0][None], None],
        *model,
        base=[ops.Bernoulli(0.0)] * 2,
        betas=[0, 0.25, 1],
        steps=30,
    )
    assert exact.p_value([x[-1] for x in result.state]) > FALSE_ALARM
    with fastrbm.backend("reference"):
        assert ops.gibbs(start, *model, steps=30)[0].mean() < 0.01 < 0.7 < exact.law[-1, -1]
