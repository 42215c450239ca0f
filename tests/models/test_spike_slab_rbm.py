import math

import pytest
import slab_oracle
import torch
from oracle import FALSE_ALARM, Z_LIMIT, z_score
from torch.testing import assert_close
from wrappers import scrambled

import fastrbm
from fastrbm.training import jumps


def defined(model):
    return slab_oracle.Model(model.weight, model.units()).map(torch.Tensor.detach)


def p_value(model, state):
    visible, spike, slab = state
    return slab_oracle.Enumeration(defined(model)).p_value(
        visible - model.visible_bias.detach(), spike, slab
    )


@pytest.mark.parametrize("modulated", [True, False])
@pytest.mark.parametrize("sizes", [(3, 2), (2, 4)])
def test_log_z_and_log_prob_are_those_of_the_mixture_of_gaussians(sizes, modulated):
    model = scrambled("slab", *sizes, modulated=modulated, spread=0.7, dtype=torch.float64)
    law, rows = slab_oracle.Enumeration(defined(model)), torch.randn(5, sizes[0]).double()
    assert fastrbm.exact_log_z(model) == pytest.approx(law.log_z, abs=1e-10)
    parts = torch.distributions.MultivariateNormal(
        law.means + model.visible_bias, precision_matrix=law.factors @ law.factors.mT
    )
    joint = parts.log_prob(rows[:, None]) + law.law.log()
    assert_close(model.log_prob(rows, log_z=law.log_z), joint.logsumexp(1))
    slab_means = (rows - model.visible_bias) @ model.weight + model.slab_mean
    assert_close(model(rows), joint.softmax(1) @ law.spikes * slab_means)


@pytest.mark.parametrize(
    "sampler", [fastrbm.Gibbs(), fastrbm.ParallelTempering(3, adapt=False)], ids=type
)
def test_samplers_draw_the_law_of_the_energy(sampler):
    model = scrambled("slab", spread=0.6)
    state, _ = sampler.step(model, sampler.init(model, 6000), repeats=40)
    assert p_value(model, sampler.joint(state)) > FALSE_ALARM
    with torch.no_grad():
        model.log_precision += 0.3
    assert p_value(model, sampler.joint(state)) < FALSE_ALARM


def test_tempering_swaps_and_keeps_each_rungs_law():
    model = scrambled("slab", 3, 2, spread=0.9)
    sampler = fastrbm.ParallelTempering(betas=[0.2, 0.7, 1], adapt=False)
    state, info = sampler.step(model, sampler.init(model, 6000), repeats=40)
    assert ((info.swap_rates > 0.2) & (info.swap_rates < 0.95)).all() and info.round_trips.any()
    for rung, beta in enumerate(sampler.betas[:2]):
        visible, spike, slab = (x[rung] for x in state["chains"])
        law = slab_oracle.Enumeration(defined(model).tempered(beta))
        assert law.p_value(visible - model.visible_bias.detach(), spike, slab) > FALSE_ALARM


def test_jumps_reach_the_law_from_a_wrong_start():
    model, state, scouts = scrambled("slab", spread=0.9), (torch.full((6000, 3), 3.0),), None
    for _ in range(6):
        state, scouts = jumps.jump(model.view(), state, (torch.randn(9, 3),), scouts, None)
    # The chains share a pool of proposals, so only the law given the spikes is sampled afresh.
    law = slab_oracle.Enumeration(defined(model))
    shares = torch.bincount((state[1] @ torch.tensor([1.0, 2.0])).long(), minlength=4) / 6000
    assert_close(shares.double(), law.law, atol=0.1, rtol=0)
    spikes = law.spikes[torch.multinomial(law.law, 6000, replacement=True)]
    assert p_value(model, model.view().start_from_odd(spikes, None)) > FALSE_ALARM


@pytest.mark.filterwarnings("ignore::fastrbm.AISWarning")
@pytest.mark.parametrize("n_steps", [1, 2, 4])
def test_the_mean_ais_weight_is_the_ratio_of_z(n_steps):
    model = scrambled("slab", spread=0.2)
    estimate = fastrbm.ais(
        model, n_steps=n_steps, n_chains=40_000, data=torch.ones(1, 3), reverse=False
    )
    ratio = math.exp(fastrbm.exact_log_z(model) - estimate.base_log_z)
    assert abs(z_score(estimate.log_weights.exp(), ratio)) < Z_LIMIT and estimate.stderr < 0.01


@pytest.mark.parametrize("sizes", [(40, 7), (7, 40), (9, 9)])
@pytest.mark.parametrize("size", [1, 1e2, 1e4])
def test_no_values_of_the_parameters_make_z_infinite(sizes, size):
    model = scrambled("slab", *sizes, modulated=False, spread=3)
    with torch.no_grad():
        model.free_weight *= size
    view = model.view()
    scaled = view.weight.double() / view.precision.double().sqrt()[:, None]
    assert 0.99 < torch.linalg.matrix_norm(scaled, 2) < 1
    assert model.log_prob(torch.ones(sizes[0]), log_z=0.0).isfinite()


def unconstrained(weight, modulation=None):
    weight = torch.tensor(weight)
    model = fastrbm.SpikeSlabRBM(*weight.shape, modulated=bool(modulation), constrained=False)
    with torch.no_grad():
        model.weight.copy_(weight)
        if modulation:
            model.log_modulation.copy_(torch.tensor(modulation).log())
    return model


@pytest.mark.parametrize(
    "model",
    [
        unconstrained([[1.01]]),
        unconstrained([[0.8, 0.8]]),
        # Both spikes together are proper, but the first alone is not.
        unconstrained([[1.5, 0.0]], [[0.1, 5.0]]),
    ],
)
def test_a_model_whose_z_is_infinite_gives_no_likelihood(model):
    flow, rows = fastrbm.PIAF(model, hidden=[2]), torch.zeros(1, 2, 1)
    recurrent = fastrbm.Recurrent(flow, hidden_size=2)
    for call in [
        *(lambda x=x: x.log_prob(rows, log_z=torch.zeros(1, 2)) for x in (model, flow, recurrent)),
        *(lambda x=x: fastrbm.exact_log_z(x) for x in (model, flow)),
        *(lambda x=x: fastrbm.ais(x, n_steps=2, data=rows) for x in (model, flow)),
        lambda: fastrbm.ais(model, n_steps=2),
        lambda: recurrent.exact_log_z(rows),
        lambda: recurrent.ais(rows),
    ]:
        with pytest.raises(ValueError, match="Z may be infinite"):
            call()
    with pytest.raises(ValueError, match="constrained=True"):
        fastrbm.fit(flow, rows, epochs=1)


def test_modulation_can_certify_weights_of_a_norm_over_1():
    model = unconstrained([[1.5, 0.2], [0.3, 2.0]], [[2.0, 0.1], [1.0, 4.5]])
    exact = slab_oracle.Enumeration(defined(model)).log_z
    assert fastrbm.exact_log_z(model) == pytest.approx(exact, abs=1e-9)


def test_imputation_gives_the_conditional_mean_and_samples_the_conditional_law():
    model, row = scrambled("slab", spread=0.6), torch.tensor([1.5, math.nan, math.nan])
    observed, filled = ~row.isnan(), model.impute(row)
    draws = model.impute(row.expand(6000, 3), observed, sample=True, steps=30)
    law = slab_oracle.Enumeration(defined(model), observed, (filled - model.visible_bias).detach())
    assert filled[0] == row[0] and (draws[:, 0] == row[0]).all()
    mean = law.law @ law.means + model.visible_bias[1:].detach()
    assert_close(filled[1:], mean.float())
    assert z_score(draws[:, 1:], mean).abs().max() < Z_LIMIT


def test_reconstruction_keeps_what_lies_along_the_weights():
    model = fastrbm.SpikeSlabRBM(2, 1, modulated=False)
    with torch.no_grad():
        model.free_weight.copy_(torch.tensor([[100.0], [0.0]]))
        model.hidden_bias += 30
        model.visible_bias += 1
    assert_close(model.reconstruct([5.0, 7.0]), torch.tensor([5.0, 1.0]), atol=1e-3, rtol=0)


def test_an_unconstrained_model_is_never_taken_for_a_constrained_one():
    model = unconstrained([[2.0]])
    with pytest.raises(RuntimeError, match="must check that Z is finite"):
        torch.vmap(lambda x: model.log_prob(x, log_z=0.0))(torch.ones(2, 1))
    with pytest.raises(RuntimeError, match="free_weight"):
        model.load_state_dict(fastrbm.SpikeSlabRBM(1, 1, modulated=False).state_dict())
