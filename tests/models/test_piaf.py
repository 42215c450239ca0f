import copy
import math

import pytest
import torch
from oracle import Z_LIMIT, assert_identical, z_score
from torch.testing import assert_close
from wrappers import FLOWS, banana, fresh, scrambled

import fastrbm


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_the_log_determinant_is_autograds_and_the_inverse_is_exact(steps, backend):
    model, rows = scrambled("flow-gaussian", 4, steps=steps, spread=0.15), torch.randn(3, 4)
    y, log_det = model.encode(rows)
    jacobians = [torch.autograd.functional.jacobian(lambda x: model.encode(x)[0], x) for x in rows]
    assert_close(log_det, torch.stack(jacobians).slogdet()[1])
    # The order turns round from step to step.
    assert jacobians[0].triu(1).any() == (steps > 1) and jacobians[0].tril(-1).any()
    assert_close(model.decode(y), rows)
    assert (model.decode(y, exact=False) - rows).abs().max() > 0.01


@pytest.mark.parametrize("kind", FLOWS)
def test_z_is_the_bases_and_the_features_are_those_of_the_encoded_rows(kind):
    model, rows = scrambled(kind), torch.randn(200, 3)
    y, log_det = model.encode(rows)
    log_z = fastrbm.exact_log_z(model)
    assert log_z == fastrbm.exact_log_z(model.base)
    assert_close(model.log_prob(rows, log_z=log_z), model.base.log_prob(y, log_z=log_z) + log_det)
    assert_close(model(rows), model.base(y))
    assert_close(fastrbm.Gibbs().init(model, 200, data=rows)[0], y)
    assert_close(model.encode(model.reconstruct(rows[:5]))[0], model.base.reconstruct(y[:5]))
    estimate = fastrbm.ais(model, n_steps=300, data=model.sample(200, steps=20))
    assert abs(estimate.log_z - log_z) < Z_LIMIT * estimate.stderr < 0.2


def gradients(value, module):
    grads = torch.autograd.grad(
        value, list(module.parameters()), retain_graph=True, materialize_grads=True
    )
    return torch.cat([x.flatten() for x in grads])


@pytest.mark.parametrize("kind", FLOWS)
@pytest.mark.parametrize("persistent", [False, True])
def test_the_encoder_learns_by_the_likelihood_and_the_decoder_by_the_auxiliary_loss(
    kind, persistent
):
    model, rows = scrambled(kind, dtype=torch.float64), torch.randn(9, 3).double()
    loss = fastrbm.ContrastiveLoss(model, fastrbm.Gibbs(), persistent)
    value, auxiliary = loss(rows), model.auxiliary_loss(rows).mean()
    likelihood = model.log_prob(rows, log_z=0.0).mean()
    assert_close(loss.auxiliary_loss, auxiliary)
    for step in model.flow:
        assert_close(gradients(value, step.encoder), -gradients(likelihood, step.encoder))
        assert_close(gradients(value, step.decoder), gradients(auxiliary, step.decoder))
        assert gradients(value, step.decoder).any()
    of_samples = model.base.free_energy(loss.phases.model[0]).mean()
    assert_close(gradients(value, model.base), gradients(-likelihood - of_samples, model.base))


def test_the_auxiliary_loss_is_the_papers():
    model, rows = scrambled("flow-gaussian", steps=1), torch.randn(4, 3)
    (step,), encoded = model.flow, model.encode(rows)[0]
    y = (encoded - model.base_location) / model.base_scale
    (m_hat, r_hat), (m, r) = (
        network(x).unbind(-1)
        for network, x in ((step.encoder, (rows - model.location) / model.scale), (step.decoder, y))
    )
    expected = (r.sigmoid().log() - r_hat.sigmoid().log()).abs() + (m - m_hat).abs()
    assert_close(model.auxiliary_loss(rows), expected.sum(1))
    decoded = r.sigmoid() * y + (1 - r.sigmoid()) * m
    assert_close(model.decode(encoded, exact=False), model.location + model.scale * decoded)


@pytest.mark.slow
def test_training_teaches_the_decoder_to_undo_the_encoder():
    model = fresh("flow-gaussian", 2, steps=1, hidden=(32, 32), activation="relu")
    rows, untaught = banana(512), copy.deepcopy(model.flow[0].decoder)
    history = fastrbm.fit(model, rows, epochs=70, batch_size=64, persistent=False, progress=False)
    y = model.encode(rows)[0]
    assert (model.decode(y, exact=False) - rows).abs().mean() < 0.03
    assert history.auxiliary_loss[-1] < max(history.auxiliary_loss) / 3
    model.flow[0].decoder = untaught
    assert (model.decode(y, exact=False) - rows).abs().mean() > 0.15


def test_imputation_follows_the_conditional_density():
    model = scrambled("flow-gaussian", 2, spread=0.2)
    line = torch.linspace(-12, 12, 2001)
    law = (-model.free_energy(torch.stack([line, torch.ones_like(line)], 1))).softmax(0).detach()
    rows, observed = torch.tensor([math.nan, 1.0]).expand(400, 2), torch.tensor([False, True])
    with torch.inference_mode():
        draws = model.impute(rows, observed, sample=True, steps=30)
    assert (draws[:, 1] == 1).all()
    for power in (1, 2):
        assert abs(z_score(draws[:, 0] ** power, law @ line**power)) < Z_LIMIT
    means = model.impute(rows[:2], observed, steps=40)[:, 0]
    assert (means - law @ line).abs().max() < 0.03 * draws[:, 0].std()


def test_a_row_that_overflows_the_flow_has_no_probability_and_spoils_no_other():
    model, rows = scrambled("flow-slab", spread=1.0, activation="relu"), torch.randn(20, 3) * 1e6
    rows[0] = model.location
    assert not model.encode(rows)[0].isfinite().all()
    scores = model.log_prob(rows, log_z=0.0)
    assert not scores.isnan().any() and scores.min() == -math.inf
    assert_close(scores[0], model.log_prob(rows[0], log_z=0.0))


def test_autocast_leaves_the_density_as_it_is():
    model, rows = scrambled("flow-slab"), torch.randn(5, 3)
    with torch.autocast("cpu", torch.bfloat16):
        scores = model.log_prob(rows, log_z=0.0)
    assert_identical(scores, model.log_prob(rows, log_z=0.0))


@pytest.mark.parametrize("base", ["binary", "flow-slab", "rnn-gaussian"])
def test_only_a_continuous_rbm_can_be_the_base(base):
    with pytest.raises(TypeError, match="GaussianRBM or a SpikeSlabRBM"):
        fastrbm.PIAF(fresh(base))


def test_a_broken_flow_is_no_flow_of_zero_probability():
    model, rows = fresh("flow-gaussian"), torch.randn(3, 3)
    assert model.log_prob(rows, log_z=math.nan).isnan().all()
    model.flow[0].encoder.layers[0].bias.detach().fill_(math.nan)
    with pytest.raises(ValueError, match="parameters are not all finite"):
        model.log_prob(rows, log_z=0.0)


@pytest.mark.parametrize("kind", FLOWS)
def test_log_prob_compiles_whole(kind):
    model, rows = scrambled(kind, steps=1), torch.randn(3, 3)
    compiled = torch.compile(model.log_prob, fullgraph=True, backend="eager")
    assert_close(compiled(rows, log_z=1.0), model.log_prob(rows, log_z=1.0))
