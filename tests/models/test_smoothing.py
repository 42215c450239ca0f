"""A `Recurrent` model's gaps given the whole sequence, against sums over all their values."""

import itertools
import math

import pytest
import torch
from oracle import assert_identical
from test_frame_jumps import markov_clusters
from torch.testing import assert_close
from wrappers import BASES, FLOWS, rows_for, scrambled

import fastrbm
from fastrbm.models.smoothing import normaliser, particles, sums
from fastrbm.models.smoothing.normaliser import Normaliser
from fastrbm.modes import enumeration

LIMIT = 0.03


@torch.no_grad()
def attentive(kind):
    """Return a model in which a frame says much about those after it, and one of its sequences."""
    torch.manual_seed(0)
    model = scrambled(f"rnn-{kind}").requires_grad_(False)
    model.readout.weight.mul_(8 if kind == "binary" or "slab" in kind else 3)
    model.rnn.weight_ih_l0.mul_(3 if kind == "binary" else 1.5)
    if "slab" in kind:
        model.machine.slab_mean.add_(2)
        model.machine.hidden_bias.sub_(model.machine.view().log_marginal(torch.eye(2)).float())
        model.machine.hidden_bias.add_(model.machine.view().log_marginal(torch.zeros(1, 2)).float())
    return model, model.sample(1, n_frames=4)[0]


def posterior(model, x, values):
    """Return every way to fill the gaps of a sequence with these values, and its probability."""
    gaps = x.isnan()
    cells = torch.cartesian_prod(*[values] * int(gaps.sum())).view(-1, int(gaps.sum()))
    every = x.repeat(len(cells), 1, 1).masked_scatter(gaps, cells)
    return cells, model.log_prob(every, log_z=model.exact_log_z(every)).sum(1).softmax(0).float()


@pytest.mark.parametrize(
    ("kind", "annealed"),
    [
        pytest.param(x, y, marks=[pytest.mark.slow if y else pytest.mark.long] * (x in FLOWS))
        for x in BASES
        for y in (False, True)
    ],
)
def test_means_are_given_the_later_frames_too(kind, annealed, monkeypatch):
    model, x = attentive(kind)
    if annealed:
        monkeypatch.setattr(enumeration, "ROW_COST", 0)
    x[0, 0] = x[1, 2] = math.nan
    values, unit = torch.linspace(-14, 14, 141), None
    if kind == "binary":
        x[1], x[2, :2], values, unit = math.nan, math.nan, torch.tensor([0.0, 1.0]), 1
    cells, law = posterior(model, x, values)
    mean, gaps = law @ cells, x.isnan()
    unit = unit or (law @ (cells - mean).square()).sqrt()
    # One run of a flow has a standard error of about 0.02.
    seeds = [torch.Generator().manual_seed(i) for i in range(4 if kind in FLOWS else 1)]
    found = torch.cat([model.impute(x[None], steps=40, generator=seed) for seed in seeds]).mean(0)
    assert_identical(found[~gaps], x[~gaps])
    assert ((found[gaps] - mean) / unit).abs().max() < LIMIT
    earlier, law = posterior(model, x[:1], values)
    assert (((law @ earlier)[0] - mean[0]) / unit).abs().max() > 3 * LIMIT


@pytest.mark.parametrize(
    ("kind", "row_cost"),
    [
        ("slab", 2**20),
        pytest.param("gaussian", 0, marks=pytest.mark.slow),
        pytest.param("slab", 0, marks=pytest.mark.long),
    ],
)
def test_chains_over_the_gaps_find_the_same_means(kind, row_cost, monkeypatch):
    model, x = attentive(kind)
    monkeypatch.setattr(enumeration, "ROW_COST", row_cost)
    # Every frame is thin at once, as if too few particles were left.
    monkeypatch.setattr(particles, "_AMPLE", 2)
    monkeypatch.setattr(particles, "_THIN", 2)
    x[0, 0] = x[1, 2] = math.nan
    cells, law = posterior(model, x, torch.linspace(-14, 14, 141))
    errors = model.impute(x[None], steps=60 if row_cost else 200)[0][x.isnan()] - law @ cells
    assert (errors / (law @ (cells - law @ cells).square()).sqrt()).abs().max() < LIMIT


def test_chains_start_from_what_the_frames_after_a_sharp_one_say():
    values, rows = torch.linspace(-1, 1, 2**14)[:, None], torch.arange(2**14)
    gap = particles._Gap(0, values, torch.zeros(1), values.var(0), rows)
    stretch = particles._Stretch(-8000 * (values[:, 0].double().abs() - 0.5) ** 2, [gap])
    parents = stretch.resample(1, None)
    assert (stretch.joined() > 0).float().mean() == pytest.approx(0.5, abs=0.1)
    stretch.log_weights += 10 * values[parents, 0]
    stretch.resample(2, None)
    assert (stretch.joined() > 0).all()


@pytest.mark.parametrize("n_common", [1, 4])
def test_persistent_chains_follow_log_z_as_the_biases_move(n_common, monkeypatch):
    monkeypatch.setattr(normaliser, "_COMMON", n_common)
    monkeypatch.setattr(enumeration, "ROW_COST", 0)
    machine = attentive("slab")[0].machine
    log_z, end = Normaliser(machine, torch.zeros(64, 3), None), torch.tensor([3.0, -2.0])
    first, *_, last = (log_z(share * end.expand(64, 2))[0] for share in torch.linspace(0, 1, 20))
    start = fastrbm.exact_log_z(machine)
    machine.hidden_bias += end
    assert (last - first).mean() == pytest.approx(fastrbm.exact_log_z(machine) - start, abs=LIMIT)


def test_draws_have_the_joint_law_of_the_gaps():
    model, x = attentive("binary")
    x[0, 0] = x[1, 1] = x[2, 2] = math.nan
    law, n = posterior(model, x, torch.tensor([0.0, 1.0]))[1], 150
    drawn = model.impute(x.expand(n, -1, -1), sample=True)[:, x.isnan()]
    counts = (drawn @ torch.tensor([4.0, 2.0, 1.0])).long().bincount(minlength=8)
    assert ((counts - n * law).abs() < 1 + 3.5 * (n * law * (1 - law)).sqrt()).all()


def test_a_forecast_averages_over_the_frames_between():
    model, x = attentive("binary")
    x[1:] = math.nan
    cells, law = posterior(model, x, torch.tensor([0.0, 1.0]))
    assert_close(model.impute(x[None])[0, 1:].flatten(), law @ cells, atol=LIMIT, rtol=0)
    in_turn = model.impute(x[None], mean_field=True)
    assert (in_turn[0, 1:].flatten() - law @ cells).abs().max() > LIMIT


def test_no_particles_are_needed_where_later_frames_cannot_matter(monkeypatch):
    monkeypatch.setattr(particles.Smoother, "filled", None)
    model, x = attentive("gaussian")
    x[2, 1] = x[3] = math.nan
    assert model.impute(x[None], sample=True).isfinite().all()
    cells, law = posterior(model, x[:3], torch.linspace(-14, 14, 281))
    assert_close(model.impute(x[None], lengths=[3])[0, 2, 1:2], law @ cells, atol=1e-4, rtol=0)


def markov(base, reading, readout):
    """Return a model whose GRU gives ``tanh(reading @ frame)``, and forgets all before it."""
    model, n = fastrbm.Recurrent(base, hidden_size=len(reading)).requires_grad_(False), len(reading)
    for parameter in model.rnn.parameters():
        parameter.zero_()
    model.rnn.bias_ih_l0[n : 2 * n], model.rnn.weight_ih_l0[2 * n :] = -30, reading
    model.readout.weight.copy_(readout)
    return model


def test_a_long_sequence_with_a_gap_in_every_frame_is_smoothed_throughout():
    torch.manual_seed(0)
    base = fastrbm.RBM(4, 2).requires_grad_(False)
    base.weight.normal_()
    model = markov(base, torch.randn(6, 4), 1.2 * torch.randn(6, 6))
    x = model.sample(1, n_frames=100)[0]
    observed = torch.rand(x.shape).argsort(1) < 2
    # The frames are a Markov chain over 16 states, so the forward-backward algorithm is exact.
    frames = torch.tensor([*itertools.product([0.0, 1.0], repeat=4)])
    pairs = frames[torch.cartesian_prod(torch.arange(16), torch.arange(16))]
    first, moves = model.log_prob(pairs, log_z=model.exact_log_z(pairs)).exp().T.view(2, 16, 16)
    fits = ((frames == x[:, None]) | ~observed[:, None]).all(2)
    forward, backward = [first[:, 0] * fits[0]], [torch.ones_like(moves[0])]
    for early, late in zip(fits[1:], fits.flip(0), strict=False):
        forward.append(forward[-1] @ moves * early)
        backward.insert(0, moves @ (backward[0] * late))
    exact, filtered = (
        y / y.sum(1, True) @ frames.double()
        for y in (torch.stack(forward) * torch.stack(backward), torch.stack(forward))
    )
    assert (filtered - exact).abs().max() > 0.5
    assert (model.impute(x[None], observed)[0] - exact).abs().max() < LIMIT


def random_walk(width, n_hidden=2):
    """Each frame is the one before it plus standard normal noise."""
    base = fastrbm.GaussianRBM(width, n_hidden).requires_grad_(False)
    base.weight.zero_()
    readout = torch.cat([torch.zeros(n_hidden, width), 1000 * torch.eye(width)])
    return markov(base, torch.eye(width) / 1000, readout)


def test_a_wide_gap_in_a_random_walk_is_bridged():
    torch.manual_seed(0)
    x, model = torch.randn(7, 20).cumsum(0), random_walk(20)
    x[1:6] = math.nan
    share = torch.arange(1, 6)[:, None] / 6
    mean, spread = x[0].lerp(x[6], share), (6 * share * (1 - share)).sqrt()
    assert ((model.impute(x[None])[0, 1:6] - mean) / spread).square().mean().sqrt() < LIMIT
    drawn = model.impute(x.expand(2, -1, -1), sample=True)[:, 1:6]
    assert ((drawn - mean) / spread).square().mean() == pytest.approx(1, abs=0.4)


@pytest.mark.parametrize("kind", ["binary", "flow-slab"])
def test_half_precision_and_autocast_are_taken(kind):
    model, x = scrambled(f"rnn-{kind}"), rows_for(kind, 1, 3, 3)
    x[0, 0, 0] = x[0, 1] = math.nan
    plain = model.impute(x, steps=2)
    with torch.autocast("cpu"):
        assert_identical(model.impute(x, steps=2), plain)
    filled = model.bfloat16().impute(x, steps=2, sample=True)
    assert filled.dtype == torch.bfloat16 and filled.isfinite().all()


def test_means_repeat_and_bad_options_are_refused():
    model, x = scrambled("rnn-flow-slab"), rows_for("slab", 1, 3, 3)
    x[0, 0, 0], before = math.nan, torch.get_rng_state()
    assert_identical(model.impute(x, steps=2), model.impute(x, steps=2))
    assert_identical(torch.get_rng_state(), before)
    with pytest.raises(TypeError, match="stepz"):
        model.impute(x, stepz=2)
    with pytest.raises(ValueError, match="steps"):
        model.impute(x, steps=0)


def test_a_sum_over_many_spikes_has_the_states_that_chains_seldom_reach():
    torch.manual_seed(0)
    x = markov_clusters(3 * torch.randn(3, 6), False, 0.95, 300, 8)[0].flatten(0, 1)
    base = fastrbm.SpikeSlabRBM(6, 9)
    fastrbm.fit(base, x, epochs=8, progress=False)
    base = base.requires_grad_(False).remembering(base.modes.float())
    frame = sums.Frame(base, x[0], torch.zeros(6, dtype=torch.bool))
    points, log_weights = frame.sum(shifts := [torch.zeros(1, 9)], 50, None)
    states = (torch.arange(512)[:, None] // 2 ** torch.arange(9) % 2).double()
    found = (frame.log_masses(shifts, points)[0] + log_weights).softmax(0) @ points.double()
    assert_close(found, base.view().log_marginal(states).softmax(0) @ states, atol=LIMIT, rtol=0)
