"""`EnhancedGradient` and `AdaptiveRate` in the user's own loop, on well-separated clusters."""

import copy
import math

import pytest
import torch
from layered_kinds import LAYERED, build, data_for
from oracle import assert_identical

import fastrbm
from fastrbm import AdaptiveRate, ContrastiveLoss, EnhancedGradient, Gibbs


def clusters():
    torch.manual_seed(0)
    rows = 10 * torch.randn(3, 30)[torch.randint(3, (1012,))] + torch.randn(1012, 30)
    return ((rows - rows.mean(0)) / rows.std(0)).split(512)


def score(model, rows):
    nats = model.elbo if hasattr(model, "elbo") else model.log_prob
    return nats(rows, log_z=fastrbm.exact_log_z(model)).mean().item()


@pytest.mark.parametrize(
    ("deep", "adaptive", "rate"), [(False, False, 0.01), (True, False, 0.05), (False, True, 0.05)]
)
def test_adam_on_the_enhanced_gradient_learns_clusters(deep, adaptive, rate):
    train, test = clusters()
    model = fastrbm.GaussianDBM([30, 8, 4]) if deep else fastrbm.GaussianRBM(30, 8)
    loss = ContrastiveLoss(model, Gibbs(5), reweight=True, jump=True)
    enhanced = EnhancedGradient(model, torch.optim.Adam(model.parameters(), rate))
    chooser = AdaptiveRate(model, enhanced, upper_bound=rate)
    for batch, further in train[torch.randint(512, (400, 2, 64))]:
        loss(batch).backward()
        chooser.step(loss.phases, further) if adaptive else enhanced.step(loss.phases)
    # Independent units give -42.5.
    assert score(model, test) > -6


def test_a_longer_fit_on_the_enhanced_gradient_matches_the_centred_one():
    train, test = clusters()
    scores = []
    for gradient in ("enhanced", "centred"):
        model = fastrbm.GaussianRBM(30, 8)
        fastrbm.fit(model, train, epochs=40, batch_size=32, gradient=gradient, progress=False)
        scores.append(score(model, test))
    assert scores[0] > scores[1] - 2 > -2


@pytest.mark.parametrize("kind", LAYERED)
@pytest.mark.parametrize("wrapper", ["enhanced", "adaptive", "both"])
def test_a_long_step_is_shortened_to_the_limit(kind, wrapper):
    start, rows = build(kind), data_for(kind, 32)

    def length(limit):
        torch.manual_seed(0)
        loss = ContrastiveLoss(model := copy.deepcopy(start), Gibbs())
        loss(rows).backward()
        update, options = torch.optim.Adam(model.parameters(), 0.02), {"trust_limit": limit}
        if wrapper != "adaptive":
            update, options = EnhancedGradient(model, update, **options), {}
        if wrapper == "enhanced":
            update.step(loss.phases)
        else:
            AdaptiveRate(model, update, upper_bound=1, **options).step(loss.phases, rows)
        states = loss.phases.data, loss.phases.model
        return (
            torch.cat([model.state_energy(x) - start.state_energy(x) for x in states]).std().item()
        )

    limit = length(math.inf) / 4
    assert length(limit) == pytest.approx(limit, rel=0.1)


def test_the_optimisers_state_dict_resumes_a_loop_exactly():
    def go_on(model, state):
        torch.manual_seed(0)
        adam = torch.optim.Adam(model.parameters(), 0.05)
        loss = ContrastiveLoss(model, Gibbs(), persistent=False)
        if state:
            adam.load_state_dict(copy.deepcopy(state))
        return adam, loss, EnhancedGradient(model, adam)

    def steps(loss, enhanced):
        torch.manual_seed(1)
        for batch in data_for("gaussian", 24).split(8):
            loss(batch).backward()
            enhanced.step(loss.phases)

    adam, *first = go_on(model := build("gaussian"), None)
    steps(*first)
    _, *second = go_on(resumed := copy.deepcopy(model), adam.state_dict())
    steps(*first)
    steps(*second)
    assert_identical(resumed.state_dict(), model.state_dict())


def test_a_bad_or_misplaced_limit_is_refused():
    sgd = torch.optim.SGD((model := build("binary")).parameters(), 0.1)
    with pytest.raises(ValueError, match="trust_limit must be"):
        EnhancedGradient(model, sgd, trust_limit=0)
    with pytest.raises(ValueError, match="Give trust_limit to the EnhancedGradient"):
        AdaptiveRate(model, EnhancedGradient(model, sgd), upper_bound=1, trust_limit=1)


def test_plain_adam_on_the_default_loss_learns_clusters():
    train, test = clusters()
    model = fastrbm.GaussianRBM(30, 8)
    loss, adam = ContrastiveLoss(model, Gibbs(5)), torch.optim.Adam(model.parameters(), 0.01)
    for batch in train[torch.randint(512, (600, 64))]:
        loss(batch).backward()
        adam.step()
        adam.zero_grad()
    assert score(model, test) > -6
