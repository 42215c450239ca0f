import math

import pytest
import torch
from oracle import FALSE_ALARM, assert_identical
from rbms import ALL_KINDS, KINDS, exact, likelihood, tiny

import fastrbm
from fastrbm import ContrastiveLoss, Gibbs
from fastrbm.training import jumps


def scores(kind, n_hidden, rows, *, epochs):
    """Fit to 256 rows, and return the others' likelihood before and after."""
    model, found = getattr(fastrbm, kind)(rows.shape[1], n_hidden), []
    for n_epochs in (0, epochs):
        fastrbm.fit(model, rows[:256], epochs=n_epochs, progress=False)
        found.append(likelihood(model, rows[256:]))
    return found


@pytest.mark.parametrize(("seed", "n_clusters", "n_hidden"), [(21, 3, 8), (22, 4, 12), (23, 5, 16)])
def test_fit_comes_near_well_separated_gaussian_clusters(seed, n_clusters, n_hidden):
    torch.manual_seed(seed)
    centres = 5 * torch.randn(n_clusters, 20)
    rows = centres[torch.randint(n_clusters, (1000,))] + torch.randn(1000, 20)
    start, end = scores("GaussianRBM", n_hidden, rows, epochs=20)
    source = -math.log(n_clusters) - 10 * math.log(2 * math.pi * math.e)
    assert source - end < 0.25 * (source - start)


@pytest.mark.parametrize("seed", [24, 25])
def test_fit_comes_near_binary_prototypes(seed):
    torch.manual_seed(seed)
    rows = (torch.rand(8, 200) < 0.5)[torch.randint(8, (1000,))]
    start, end = scores("RBM", 12, rows, epochs=30)
    source = -math.log(8)
    assert source - end < 0.1 * (source - start)


@pytest.mark.parametrize(
    ("kind", "pool", "n_calls", "n_chains"),
    [*((x, 1, 500, 1) for x in KINDS), *((x, 200_000, 1, 10_000) for x in ALL_KINDS)],
)
def test_jumps_keep_the_models_law_whatever_the_batch(kind, pool, n_calls, n_chains, monkeypatch):
    # The chains of a call share their pool, so they are independent only if it dwarfs them.
    monkeypatch.setattr(jumps, "POOL", pool)
    model = tiny(kind, 2, 2 if pool == 1 else 3).double()
    law, view, batch = exact(model), model.view(), torch.ones(20, 2, dtype=torch.float64)
    data = model.data_state(batch)
    starts = zip(*(x.split(n_chains) for x in law.sample(n_calls * n_chains)), strict=True)
    moved = [jumps.jump(view, chains, data, None, None)[0] for chains in starts]
    assert law.p_value([torch.cat(layer) for layer in zip(*moved, strict=True)]) > FALSE_ALARM


@pytest.mark.parametrize("jump", [False, True])
def test_chains_find_a_wide_models_mode_far_from_the_batch(jump):
    # Two modes, all off and all on. The second has 20 nats more.
    model = fastrbm.RBM(40, 100)
    model.weight.data.fill_(1), model.visible_bias.data.fill_(-50)
    model.hidden_bias.data.fill_(-19.8)
    loss = ContrastiveLoss(model, Gibbs(), jump=jump)
    for _ in range(5):
        loss(torch.zeros(20, 40))
    assert loss.chains[0].mean().item() == jump


@pytest.mark.parametrize("jump", [False, True])
def test_chains_find_a_deep_models_mode_far_from_the_batch(jump):
    # Two modes, all off and all on. The second has 20 nats more, all from the top layer.
    model = fastrbm.DBM([40, 60, 40, 40])
    for weight in model.weights:
        weight.data.fill_(1)
    for bias, value in zip(model.biases, (-30, -40, -50, -19.5), strict=True):
        bias.data.fill_(value)
    loss = ContrastiveLoss(model, Gibbs(), jump=jump)
    for _ in range(5):
        loss(torch.zeros(20, 40))
    assert [x.mean().item() for x in loss.chains] == [jump] * 4


@pytest.mark.parametrize(("width", "jump"), [(8, True), (520, False)])
@pytest.mark.parametrize(("depth", "sampler"), [(3, None), (2, fastrbm.ParallelTempering(2))])
def test_a_deep_or_tempered_model_jumps_only_if_it_is_small(depth, sampler, width, jump):
    def weight(**options):
        torch.manual_seed(0)
        model, rows = fastrbm.GaussianDBM([width] * depth), torch.randn(16, width)
        fastrbm.fit(
            model, rows, epochs=1, pretrain_epochs=0, sampler=sampler, progress=False, **options
        )
        return model.weights[0]

    assert_identical(default := weight(), weight(jump=jump))
    assert not torch.equal(default, weight(jump=not jump))


@pytest.mark.parametrize("jump", [False, True])
def test_tempered_chains_jump_on_the_coldest_rung_alone(jump):
    # The rungs are so cold that only a jump leads from all off to all on.
    model = fastrbm.RBM(40, 100)
    model.weight.data.fill_(1), model.visible_bias.data.fill_(-50)
    model.hidden_bias.data.fill_(-19.8)
    loss = ContrastiveLoss(model, fastrbm.ParallelTempering(betas=[0.8, 0.9, 1]), jump=jump)
    loss(torch.zeros(20, 40))
    hottest, *colder = loss.chains["chains"][0]
    assert not hottest.any()
    assert sum(colder).mean().item() == jump


def test_a_restored_jumping_loss_goes_on_identically():
    model, batch = tiny("RBM", 4, 30), torch.rand(20, 4).round()
    loss, restored = (ContrastiveLoss(model, Gibbs(), jump=True) for _ in range(2))
    loss(batch)
    restored.load_state_dict(loss.state_dict())
    for each in (loss, restored):
        torch.manual_seed(1)
        each(batch)
    assert_identical(restored.chains, loss.chains)
    assert_identical(*(each.get_extra_state()["scouts"] for each in (restored, loss)))


@pytest.mark.parametrize("clustered", [False, True])
def test_a_large_binary_model_jumps_only_on_clustered_data(clustered):
    centres = (torch.rand(4, 784) < 0.5).repeat(8, 1)
    rows = centres ^ (torch.rand(32, 784) < (0.1 if clustered else 0.5))

    def weight(**options):
        torch.manual_seed(0)
        model = fastrbm.RBM(784, 500)
        fastrbm.fit(model, rows, epochs=1, progress=False, **options)
        return model.weight

    assert_identical(default := weight(), weight(jump=clustered))
    assert not torch.equal(default, weight(jump=not clustered))
