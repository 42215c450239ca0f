import copy
import io
import math

import oracle
import pytest
import torch
from oracle import FALSE_ALARM, assert_identical
from rbms import ALL_KINDS, defined, likelihood, parts, tiny, two_clusters
from torch.testing import assert_close

import fastrbm
from fastrbm import ParallelTempering, ops
from fastrbm.sampling import ladders

pytestmark = pytest.mark.filterwarnings("error::fastrbm.TemperingWarning")


def run(sampler, model, n_chains, repeats):
    return sampler.step(model, sampler.init(model, n_chains), repeats=repeats)


@pytest.mark.parametrize("kind", ALL_KINDS)
@pytest.mark.parametrize("name", ["centred", "cho"])
def test_every_rung_follows_the_family_whose_base_is_fitted_to_the_chains(kind, name):
    model = tiny(kind, 2, 2, upper=(1,), spread=0.6)
    sampler = ParallelTempering(3, base=name, damping=0.5)
    state, _ = run(sampler, model, 6000, 40)
    pooled = state["chains"][0].flatten(0, 1)
    assert_close(state["mean"], pooled.mean(0), atol=0.05, rtol=0)
    assert_close(state["variance"], pooled.var(0), atol=0, rtol=0.06)

    after, _ = sampler.frozen().step(model, state, repeats=30)
    for part in ("betas", "mean", "variance"):
        assert_identical(after[part], state[part])
    target, origin = defined(model).map(torch.Tensor.detach), 0
    base = [ops.Bernoulli(torch.zeros(size)) for size in target.sizes]
    if "Gaussian" in kind:
        visible, first, *upper = target.layers
        origin = (visible.location + target.weights[0].sum(1) / 2) * (name == "centred")
        first = first.replace(bias=first.bias + origin * visible.scale @ target.weights[0])
        target = oracle.Model(
            target.weights, [visible.replace(location=visible.location - origin), first, *upper]
        )
        base[0] = ops.Gaussian(
            state["mean"] * (name == "cho"), state["variance"].maximum(visible.variance)
        )
    elif name == "cho":
        base[0] = ops.Bernoulli(state["mean"].logit())
    for rung, beta in enumerate(state["betas"].tolist()):
        visible, *hidden = (x[rung] for x in after["chains"])
        law = oracle.Enumeration(oracle.tempered(target, base, beta))
        assert law.p_value([visible - origin, *hidden]) > FALSE_ALARM


@torch.no_grad()
def two_modes(kind, share=0.2, origin=0.0):
    """Return a model whose visibles are all high with probability ``share``, and else all low."""
    model = tiny(kind, 8, 4, upper=(2,))
    weights, biases = parts(model)
    for parameter in model.parameters():
        parameter.zero_()
    for i, weight in enumerate(weights):
        weight.fill_(1.0 if i == 0 and "Gaussian" in kind else 4.0)
        biases[i] -= weight.sum(1) / 2
        if i or "Gaussian" not in kind:
            biases[i + 1] -= weight.sum(0) / 2
    biases[0] += origin
    biases[1] += math.log(share / (1 - share)) / 4 - origin * weights[0].sum(0)
    return model


@pytest.mark.parametrize(
    ("kind", "origin"), [*((kind, 0.0) for kind in ALL_KINDS), ("GaussianDBM", 100.0)]
)
def test_tempering_weighs_the_modes_that_hold_gibbs_chains(kind, origin):
    model = two_modes(kind, origin=origin)
    middle, high = (origin, origin + 2) if "Gaussian" in kind else (0.5, 1.0)

    def share(sampler, n=1000):
        samples = model.sample(n, steps=150, sampler=sampler, data=torch.full((1, 8), high))
        return samples.mean(1) > middle

    assert share(fastrbm.Gibbs()).float().mean() > 0.98
    if not origin:  # This is why the paper's base is not the default.
        assert share(ParallelTempering(6, base="cho"), 50).float().mean() > 0.9
    assert oracle.z_score(share(ParallelTempering(6)), 0.2).abs() < oracle.Z_LIMIT


def test_the_default_rule_equalises_swaps_and_the_papers_makes_gaps_follow_them():
    model, rates, gaps = two_modes("RBM"), {}, {}
    for rule in ladders.RULES:
        _, info = run(ParallelTempering(6, rule=rule), model, 200, 2000)
        rates[rule], gaps[rule] = info.swap_rates, info.betas.diff()
        assert (info.betas[0], info.betas[-1], info.sweeps) == (0, 1, 2000)
        assert info.round_trips.shape == (200,) and info.round_trips.min() > 0
    spread = {rule: (x.max() - x.min()).item() for rule, x in rates.items()}
    assert spread["equalise"] < 0.05 and 0.2 < spread["cho"] < spread["fixed"]
    assert_close(gaps["cho"], rates["cho"] / rates["cho"].sum(), atol=0.01, rtol=0)
    assert_close(gaps["fixed"], torch.full((5,), 0.2))


@pytest.mark.parametrize("rule", ["equalise", "cho"])
@pytest.mark.parametrize("rates", [[0, 0, 0], [1, 1, 0], [0, 1, 1]])
@pytest.mark.parametrize("start", [[0.1, 0.4, 0.7, 1], [0.5, 1, 1, 1], [1, 1, 1, 1]])
def test_a_ladder_stays_one_whatever_the_rates(rule, rates, start):
    betas = first = torch.tensor(start, dtype=torch.float32)
    for _ in range(50):
        betas = ladders.adapted(betas, torch.tensor(rates), rule, 0.1)
    assert betas[0] == first[0] and ladders.checked(betas)


def test_single_steps_take_the_pairs_in_turn_and_count_journeys_across_calls():
    model, sampler = tiny("RBM", spread=0), ParallelTempering(4, adapt=False)
    for parameter in model.parameters():
        parameter.detach().zero_()
    state = sampler.init(model, 3)
    before, journeys = copy.deepcopy(state), 0
    _, whole = sampler.step(model, state, repeats=20)
    assert_identical(state, before)
    for step in range(20):
        state, info = sampler.step(model, state)
        assert info.swap_rates.tolist() == [1, min(step, 1), 1]
        journeys += info.round_trips
    # Every swap is made, so a journey takes 8 rounds, and a new one ends in every other round.
    assert journeys.tolist() == whole.round_trips.tolist() == [6, 6, 6]


@pytest.mark.parametrize("adapt", [False, True])
@pytest.mark.parametrize("kind", ["RBM", "GaussianDBM"])
def test_a_ladder_without_swaps_warns_once_and_stays_finite(kind, adapt):
    model, sampler = tiny(kind, 200, 100, spread=3), ParallelTempering(2, adapt=adapt)
    with pytest.warns(fastrbm.TemperingWarning, match="no swaps between betas 0 and 1") as caught:
        state, _ = run(sampler, model, 10, 40)
    assert caught[0].filename == __file__
    state, info = sampler.step(model, state, repeats=40)
    assert info.swap_rates.tolist() == [0] and info.betas.tolist() == [0, 1]
    assert all(x.isfinite().all() for x in (*state["chains"], state["mean"], state["variance"]))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"betas": [0, 0.6, 0.3, 1]}, ValueError, r"betas must be sorted.*0.3 at \[2\]"),
        ({"betas": [0, 0.5, 0.9]}, ValueError, "betas must end at 1"),
        ({"betas": [-1, 1]}, ValueError, r"betas must lie in \[0, 1\]"),
        ({"betas": [1]}, ValueError, "at least 2"),
        ({"betas": "hot"}, TypeError, "betas must be"),
        ({"betas": [0, 1], "n_temperatures": 3}, ValueError, "2 rungs, not 3"),
        ({}, TypeError, "n_temperatures or betas"),
        ({"n_temperatures": 1}, ValueError, "n_temperatures must be at least 2"),
        ({"n_temperatures": 3, "rule": "best"}, ValueError, "equalise, cho, fixed"),
        ({"n_temperatures": 3, "damping": 1}, ValueError, "damping must be below 1"),
    ],
)
def test_bad_settings_are_named(options, error, message):
    with pytest.raises(error, match=message):
        ParallelTempering(**options)


def test_the_state_of_another_sampler_is_refused():
    model = tiny("RBM")
    with pytest.raises(ValueError, match="state has 3 rungs, but the sampler has 8"):
        ParallelTempering(8).step(model, ParallelTempering(3).init(model, 2))
    with pytest.raises(TypeError, match="state must come from"):
        ParallelTempering(8).step(model, fastrbm.Gibbs().init(model, 2))


def test_no_chains_no_steps_and_many_rungs():
    model, sampler = tiny("RBM"), ParallelTempering(300)
    assert model.sample(0, steps=5, sampler=sampler).shape == (0, 4)
    rows = torch.eye(4)
    assert_identical(model.sample(4, steps=0, sampler=sampler, data=rows), rows)
    assert run(sampler, model, 2, 20)[1].swap_rates.min() > 0.7


@pytest.mark.parametrize("kind", ["RBM", "GaussianDBM"])
def test_a_loss_that_was_saved_goes_on_as_it_would_have(kind):
    model, file = tiny(kind), io.BytesIO()
    batch = torch.rand(8, model.n_visible).round()
    first, second = (fastrbm.ContrastiveLoss(model, ParallelTempering(4)) for _ in range(2))
    for _ in range(7):
        first(batch)
    torch.save(first.state_dict(), file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for loss in first, second:
        torch.manual_seed(1)
        for _ in range(7):
            loss(batch)
    assert_identical(first.chains, second.chains)
    assert first.double()(batch).dtype == torch.float64


def test_training_with_tempering_weighs_clusters_and_keeps_a_record():
    def draw(n_rows):
        return ((torch.rand(n_rows, 1) < 0.2) ^ (torch.rand(n_rows, 30) < 0.05)).float()

    model = fastrbm.RBM(30, 8)
    sampler = ParallelTempering(8, steps=10)
    history = fastrbm.fit(model, draw(1400), epochs=20, sampler=sampler, progress=False)
    # The source scores -6.46, and plain PCD below -16.
    assert likelihood(model, draw(5000)) > -7
    assert torch.tensor(history.betas).shape == (20, 8) and min(history.swap_rates[-1]) > 0.1
    assert fastrbm.fit(tiny("RBM", 12), two_clusters(50), epochs=1, progress=False).betas == []
