import io

import oracle
import pytest
import torch
from oracle import Z_LIMIT, assert_identical, z_score
from rbms import KINDS, defined, exact, likelihood, tiny, two_clusters
from torch.testing import assert_close

import fastrbm
from fastrbm import ContrastiveLoss, Gibbs


def gradient(value, model):
    return torch.cat([g.flatten() for g in torch.autograd.grad(value, list(model.parameters()))])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("persistent", [True, False])
def test_the_gradient_is_that_of_the_likelihood_however_many_chains(kind, persistent):
    model = tiny(kind, spread=0.5)
    batch, table = torch.rand(7, model.n_visible).round(), exact(model)
    definition = defined(model).double()
    log_z = (sum(table.log_volumes) - oracle.energy(table.state, definition)).logsumexp((0, 1))
    expected = gradient(oracle.free_energy(batch.double(), definition).mean() + log_z, model)
    loss = ContrastiveLoss(model, Gibbs(steps=30), persistent, n_chains=200)
    estimates = torch.stack([gradient(loss(batch), model) for _ in range(200)])
    assert z_score(estimates, expected).abs().max() < Z_LIMIT
    assert z_score(estimates, 1.05 * expected).abs().max() > Z_LIMIT


def test_the_negative_phase_uses_the_features_of_the_final_visibles():
    model, batch = tiny("RBM"), torch.rand(7, 4).round()
    loss = ContrastiveLoss(model, Gibbs(steps=1), n_chains=3)
    loss(batch).backward()
    samples = loss.chains[0]
    assert_close(model.weight.grad, samples.T @ model(samples) / 3 - batch.T @ model(batch) / 7)


@pytest.mark.parametrize("persistent", [True, False])
def test_pcd_continues_its_chains_and_cd_starts_at_the_batch(persistent):
    # Each visible unit copies itself through its own hidden unit, so chains stay where they start.
    model = fastrbm.RBM(2, 2).requires_grad_(False)
    model.weight.copy_(80 * torch.eye(2)), model.hidden_bias.fill_(-40)
    model.visible_bias.fill_(-39)
    loss = ContrastiveLoss(model, Gibbs(), persistent=persistent, reweight=False)
    loss(torch.zeros(3, 2))
    assert loss(torch.ones(3, 2)).item() == pytest.approx(-2.0 if persistent else 0.0, abs=1e-4)


def test_reweighted_chains_follow_modes_that_they_cannot_leave():
    # Two modes, all off and all on, whose log-odds are the hidden bias plus 160.
    model = fastrbm.RBM(8, 1).requires_grad_(False)
    model.weight.fill_(40), model.visible_bias.fill_(-20), model.hidden_bias.fill_(-160)
    batch = (torch.arange(4000) % 2)[:, None].expand(-1, 8)
    shares = []
    for reweight in (False, True):
        loss = ContrastiveLoss(model.requires_grad_(), Gibbs(), reweight=reweight, jump=False)
        for log_odds in torch.linspace(0, 4, 9):
            model.hidden_bias.data.fill_(log_odds - 160)
            shares.append(0.5 + torch.autograd.grad(loss(batch), model.hidden_bias)[0].item())
    assert shares[:9] == pytest.approx([0.5] * 9, abs=1e-4)
    # Restarts move up to 0.1% of the weight in each call.
    assert shares[9:] == pytest.approx(torch.linspace(0, 4, 9).sigmoid().tolist(), abs=0.01)


def test_a_restored_reweighted_loss_goes_on_identically():
    model, batch = tiny("RBM"), torch.rand(20, 4).round()
    loss, restored = (ContrastiveLoss(model, Gibbs(), reweight=True) for _ in range(2))
    for _ in range(3):
        loss(batch)
        model.weight.data *= 1.2
    restored.load_state_dict(loss.state_dict())
    torch.manual_seed(1)
    expected = loss(batch)
    torch.manual_seed(1)
    assert_identical(restored(batch), expected)


def test_chains_are_saved_as_extra_state_and_rest_in_evaluation():
    model, batch = tiny("RBM"), torch.rand(20, 4).round()
    loss, restored = ContrastiveLoss(model, Gibbs()), ContrastiveLoss(tiny("RBM"), Gibbs())
    loss(batch)
    torch.save(loss.state_dict(), file := io.BytesIO())
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    loss.eval()(batch)
    assert_identical(restored.chains, loss.chains)
    assert list(loss.buffers()) == []


def test_chains_follow_the_model_to_another_dtype():
    loss = ContrastiveLoss(tiny("GaussianRBM"), Gibbs())
    loss(torch.randn(5, 2))
    assert loss.double()(torch.randn(5, 2)).dtype == loss.chains[0].dtype == torch.float64


@pytest.mark.parametrize("compiled", [False, True])
def test_a_users_own_loop_learns(compiled):
    model, data = fastrbm.RBM(12, 4), two_clusters(200, noise=0.2)
    loss = ContrastiveLoss(model, Gibbs(steps=5))
    if compiled:
        loss = torch.compile(loss, fullgraph=True, backend="aot_eager")
    optimiser = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(150):
        optimiser.zero_grad()
        loss(data).backward()
        optimiser.step()
    assert likelihood(model, data) > -7  # Independent units score -8.3, and the source -6.7.


def test_a_bad_batch_is_named():
    with pytest.raises(ValueError, match="batch runs from 0 to 16"):
        ContrastiveLoss(tiny("RBM"), Gibbs())(16 * torch.eye(4))
