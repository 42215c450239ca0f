"""Trajectory tempering that starts at exact samples of its model."""

import torch

import fastrbm


def two_modes(coupling, log_odds):
    """All off, and all on. A Gibbs chain cannot cross from a coupling of about 3."""
    model = fastrbm.RBM(30, 1).requires_grad_(False)
    model.weight.fill_(coupling), model.visible_bias.fill_(-coupling / 2)
    model.hidden_bias.fill_(log_odds - 15 * coupling)
    return model


def test_the_shares_stay_right_although_the_lower_rungs_have_others():
    torch.manual_seed(0)
    rungs = [two_modes(0.4 * i, 0.0) for i in range(8)]
    rungs += [two_modes(3.0, log_odds) for log_odds in (2, 2, 2, 2, 1, 0, -1)]
    model, share = rungs[-1], torch.tensor(-1.0).sigmoid()
    is_on = torch.randperm(4000)[:, None] < 4000 * share
    rows = (model.visible_bias + is_on * model.weight.T).sigmoid().bernoulli()
    sampler = fastrbm.TrajectoryTempering(fastrbm.Trajectory(rungs))
    state = sampler.init(model, 4000, data=rows)
    assert torch.equal(sampler.visible(state), rows)
    for _ in range(5):
        state, _ = sampler.step(model, state, repeats=12)
        assert abs(sampler.joint(state)[1].mean() - share) < 0.03
