import math

import numpy as np
import oracle
import pytest
import torch
from oracle import FALSE_ALARM, assert_identical
from rbms import ALL_KINDS, DEEP_KINDS, defined, exact, exact_log_mass, tiny
from torch.testing import assert_close

import fastrbm

DEPTHS = [(), (2,), (2, 2), (1, 2, 1)]


def rows_for(model, *batch):
    return oracle.random_state(defined(model), *batch)[0]


@pytest.mark.parametrize("kind", DEEP_KINDS)
@pytest.mark.parametrize("upper", DEPTHS)
def test_log_z_and_samples_match_enumeration_at_any_depth(kind, upper):
    model = tiny(kind, upper=upper, spread=0.6)
    law = exact(model)
    assert fastrbm.exact_log_z(model) == pytest.approx(law.log_z, abs=1e-4)
    estimate = fastrbm.ais(model, n_steps=100, n_chains=2000, data=law.sample(200)[0])
    assert abs(estimate.log_z - law.log_z) < oracle.Z_LIMIT * estimate.stderr < 0.05
    assert abs(estimate.reverse_log_z - law.log_z) < 0.05
    sampler = fastrbm.Gibbs(steps=60)
    state, _ = sampler.step(model, sampler.init(model, 20_000))
    assert law.p_value(sampler.joint(state)) > FALSE_ALARM


@pytest.mark.parametrize("kind", DEEP_KINDS)
@pytest.mark.parametrize("upper", DEPTHS)
@pytest.mark.parametrize("partly", [False, True])
def test_the_bound_rises_with_the_sweeps_and_stays_below_the_likelihood(kind, upper, partly):
    model = tiny(kind, upper=upper).double()
    rows, log_z = rows_for(model, 4).double(), fastrbm.exact_log_z(model)
    masks = torch.rand(rows.shape) < 0.5 if partly else [None] * len(rows)
    truth = torch.tensor([exact_log_mass(model, *x)[0] for x in zip(rows, masks, strict=True)])
    bounds = []
    for model.mean_field_steps in (1, 2, 3, 5, 30):
        bounds.append(model.elbo(rows, log_z=log_z, observed=masks if partly else None))
    assert (torch.stack(bounds).diff(dim=0) > -1e-12).all()
    gap = truth - log_z - bounds[-1]
    assert gap.min() > -1e-5 and gap.max() < 1
    assert (gap.max() > 1e-3) == (partly or bool(upper))


@pytest.mark.parametrize("kind", DEEP_KINDS)
def test_without_weights_the_bound_on_the_observed_units_is_exact(kind):
    model, observed = tiny(kind, 2, spread=0), torch.tensor([True, False])
    row = rows_for(model)
    bound = model.elbo(row.where(observed, math.nan), log_z=0.0, observed=observed)
    assert bound.item() == pytest.approx(exact_log_mass(model, row, observed)[0], abs=1e-4)


@pytest.mark.parametrize("kind", DEEP_KINDS)
@pytest.mark.parametrize("with_grad", [False, True])
def test_features_are_a_fixed_point_whatever_the_batch(kind, with_grad):
    model = tiny(kind, 70, 65, upper=(9, 5), spread=0.2)
    rows = rows_for(model, 2, 3)
    with torch.set_grad_enabled(with_grad):
        means = model.mean_field(rows)
        assert means[1].requires_grad == with_grad
        for layer in (1, 2, 3):
            tilt = oracle.tilt(layer, means, defined(model))
            assert_close(means[layer], (tilt + model.biases[layer]).sigmoid())
            assert_identical(model(rows, layer=layer), means[layer])
        assert_identical(model(rows), means[3])
        assert_close(model(rows[1, 2].numpy()), means[3][1, 2])
        assert model(rows[:0]).shape == (0, 3, 5)
        field = means[1] @ model.weights[0].T + model.biases[0]
        assert_close(model.reconstruct(rows), field.sigmoid() if kind == "DBM" else field)


@pytest.mark.parametrize("kind", DEEP_KINDS)
def test_features_and_the_bound_have_the_gradients_of_their_values(kind):
    model = tiny(kind, spread=0.5).double()
    rows = torch.rand(3, model.n_visible, dtype=torch.float64, requires_grad=True)
    for method in (model, model.free_energy):
        assert torch.autograd.gradcheck(lambda x, *_, f=method: f(x), [rows, *model.parameters()])
    model.requires_grad_(False)
    for method in (model, model.free_energy):
        assert torch.autograd.gradcheck(method, [rows], check_forward_ad=True)
        assert torch.autograd.gradgradcheck(method, [rows])


@pytest.mark.parametrize("with_grad", [False, True])
def test_nan_stays_in_its_row_and_certain_units_keep_the_gradient_finite(with_grad):
    model, rows = tiny("GaussianDBM", spread=1000), torch.randn(3, 2)
    model.free_energy(rows).sum().backward()
    assert all(x.grad.isfinite().all() for x in model.parameters())
    rows[1, 0] = math.nan
    with torch.set_grad_enabled(with_grad):
        for result in model(rows)[:, 0], model.free_energy(rows):
            assert result.isnan().tolist() == [False, True, False]


@pytest.mark.parametrize("kind", DEEP_KINDS)
def test_the_loss_has_the_gradient_of_the_bound(kind):
    model = tiny(kind, spread=0.6)
    rows, law = rows_for(model, 10), exact(model)
    energies = oracle.energy(law.state, defined(model).double())
    negative = model.free_energy(rows).mean() - (law.law * energies).sum()
    expected = torch.autograd.grad(negative, [*model.parameters()])
    for sampler in fastrbm.Gibbs(40), fastrbm.ParallelTempering(2, steps=40):
        loss = fastrbm.ContrastiveLoss(model, sampler, n_chains=20_000)
        actual = torch.autograd.grad(loss(rows), [*model.parameters()])
        assert_close(actual, expected, atol=0.04, rtol=0)


def test_a_gaussian_dbm_becomes_any_mixture_of_gaussians():
    shares = torch.tensor([0.5, 0.3, 0.2], dtype=torch.float64)
    means = torch.tensor([[-2.0, 0.0], [1.0, 2.0], [3.0, -1.0]], dtype=torch.float64)
    variance = torch.tensor([0.5, 1.5], dtype=torch.float64)
    points = 2 * torch.randn(6, 2, dtype=torch.float64)
    components = torch.distributions.Normal(means, variance.sqrt()).log_prob(points[:, None])
    mixture = (components.sum(2) + shares.log()).logsumexp(1)

    def error(omega):
        model = fastrbm.GaussianDBM([2, 3, 3], dtype=torch.float64)
        with torch.no_grad():
            model.log_variance.copy_(variance.log())
            model.weights[0].copy_(means.T)
            model.weights[1].copy_(omega * (4 * torch.eye(3) - 1))
            model.biases[1].copy_(shares.log() - (means**2 / (2 * variance)).sum(1) - omega)
            model.biases[2].fill_(-omega)
        masses = points.new_tensor([exact_log_mass(model, point)[0] for point in points])
        return (masses - fastrbm.exact_log_z(model) - mixture).abs().max()

    assert error(50) < 1e-9 and error(20) < error(10) and error(2) > 0.1


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_imputed_samples_follow_each_rows_own_conditional(kind):
    model = tiny(kind, 3, upper=(2,), spread=0.6)
    rows = rows_for(model, 2)
    observed = torch.tensor([[True, False, True], [False, True, False]])
    given = rows.where(observed, math.nan).expand(10_000, 2, 3)
    filled = model.impute(given, observed, sample=True, steps=40)
    assert_identical(filled[:, observed], given[:, observed])
    for i in range(2):
        _, law = exact_log_mass(model, rows[i], observed[i])
        for power in (1, 2):
            moment = (law.law[..., None] * law.state[0] ** power).sum((0, 1))
            errors = oracle.z_score(filled[:, i] ** power, moment)[~observed[i]]
            assert errors.abs().max() < oracle.Z_LIMIT


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_imputed_means_are_near_the_exact_ones_and_ignore_the_gaps(kind):
    model = tiny(kind, 3, upper=(2,), spread=0.4)
    rows = rows_for(model, 4)
    observed = torch.tensor([[1, 0, 1], [0, 1, 1], [1, 1, 0], [1, 1, 1]]).bool()
    filled = model.impute(rows, observed)
    assert_identical(model.impute(rows.where(observed, math.inf).numpy(), observed.numpy()), filled)
    assert_identical(model.impute(np.ma.array(rows.numpy(), mask=~observed), observed), filled)
    assert_identical(filled[observed], rows[observed])
    for row, mask, result in zip(rows, observed, filled, strict=True):
        _, law = exact_log_mass(model, row, mask)
        mean = (law.law[..., None] * law.state[0]).sum((0, 1))
        assert_close(result, mean.float(), atol=0.02, rtol=0)
        assert_close(model.impute(row, mask), result)


@pytest.mark.parametrize("kind", DEEP_KINDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes_give_the_same_answers(kind, dtype):
    model = tiny(kind).to(dtype).float()
    rows, observed = rows_for(model, 5), torch.arange(model.n_visible) > 0

    def answers():
        return [model(rows), model.elbo(rows, log_z=0), model.impute(rows, observed)]

    expected = answers()
    model.to(dtype)
    tolerance = 0.1 if dtype == torch.bfloat16 else 1e-5
    assert_close(answers(), expected, atol=tolerance, rtol=0, check_dtype=False)
    assert model.sample(2, steps=40, sampler=fastrbm.ParallelTempering(3)).dtype == dtype


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: fastrbm.DBM(5), TypeError, "sizes must list"),
        (lambda m: fastrbm.DBM([5]), ValueError, "at least 2 layers"),
        (lambda m: fastrbm.DBM([5, 0]), ValueError, r"sizes\[1\] must be at least 1"),
        (lambda m: m(torch.ones(4), layer=0), ValueError, "from 1 to 3, not 0"),
        (lambda m: m(torch.ones(4), layer=4), ValueError, "from 1 to 3, not 4"),
        (lambda m: m.log_prob(torch.ones(4), log_z=0), NotImplementedError, "elbo"),
        (lambda m: m.elbo(torch.ones(4), log_z=None), TypeError, "log_z must be a number"),
        (lambda m: m.elbo(torch.full((4,), 16), log_z=0), ValueError, "Divide by 16"),
        (lambda m: m.impute(torch.ones(4), [1, 0, 1, 1]), TypeError, "boolean mask"),
        (lambda m: m.impute(torch.ones(4), [True, False]), ValueError, r"shape \(2,\)"),
        (lambda m: m.impute([0, 1, math.nan, 0], True), ValueError, "row 0, column 2 is nan"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(tiny("DBM"))
