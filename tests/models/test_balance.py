"""The shares of clusters that training ends with, by enumeration of the model."""

import copy
import itertools
import pickle

import pytest
import torch
from oracle import assert_identical
from test_frame_jumps import BASES, markov_clusters
from torch.nn.functional import one_hot
from torch.testing import assert_close

import fastrbm
from fastrbm.sklearn import RBMTransformer
from fastrbm.training import balance

SHARES = torch.tensor([0.5, 0.3, 0.2])


def shares_of(sequences, centres):
    return one_hot(torch.cdist(sequences, centres).argmin(2), 3).float().mean((0, 1))


def clusters(width, *, real=False, n=512):
    """Return rows, their labels and the centres."""
    labels, centres = torch.multinomial(SHARES, n, True), torch.randn(3, width)
    if real:
        return 5 * centres[labels] + torch.randn(n, width), labels, 5 * centres
    centres = (centres > 0).float()
    return (centres[labels] - (torch.rand(n, width) < 0.03).float()).abs(), labels, centres


@torch.no_grad()
def shares(model, centres):
    view = model.machine.view()
    states = torch.tensor([*itertools.product([0.0, 1.0], repeat=view.n_enumerated)]).double()
    law = view.log_marginal(states).softmax(0)
    drawn = view.start_from_odd(states.repeat(8, 1), None)[0]
    drawn = model.decode(drawn) if isinstance(model, fastrbm.PIAF) else drawn
    nearest = torch.cdist(drawn.float(), centres).argmin(1)
    return nearest.bincount(law.repeat(8) / 8, minlength=len(centres)).float()


def balanced(model, rows):
    balance.balance(model, rows, lambda function: function(rows).mean(0), 4096)
    return model


@pytest.mark.parametrize(
    ("build", "real", "options"),
    [
        (lambda: fastrbm.DBM([100, 8, 4]), False, {}),
        (lambda: fastrbm.GaussianDBM([30, 8, 4]), True, {}),
        (lambda: fastrbm.GaussianRBM(30, 8), True, {}),
        (lambda: fastrbm.SpikeSlabRBM(30, 8), True, {}),
        (lambda: fastrbm.RBM(600, 8), False, {"sampler": fastrbm.ParallelTempering(3)}),
    ],
    ids=["deep", "deep-gaussian", "gaussian", "slab", "tempered"],
)
def test_fit_ends_with_the_datas_shares(build, real, options):
    torch.manual_seed(0)
    model = build()
    rows, labels, centres = clusters(model.n_visible, real=real)
    fastrbm.fit(model, rows, epochs=24 if real else 6, progress=False, **options)
    assert_close(shares(model, centres), labels.bincount() / 512, atol=0.03, rtol=0)


@pytest.mark.slow
def test_so_does_that_of_a_large_deep_model():
    torch.manual_seed(0)
    model, (rows, labels, centres) = fastrbm.DBM([34_000, 8, 2]), clusters(34_000, n=256)
    fastrbm.fit(model, rows, epochs=5, progress=False)
    assert_close(shares(model, centres), labels.bincount() / 256, atol=0.02, rtol=0)


def test_the_shares_are_those_of_the_weighted_rows():
    torch.manual_seed(0)
    model, (rows, labels, centres) = fastrbm.RBM(300, 8), clusters(300)
    weights = torch.tensor([1.0, 1.0, 6.0])[labels]
    fastrbm.fit(model, rows, epochs=4, sample_weight=weights, progress=False)
    assert_close(
        shares(model, centres), labels.bincount(weights) / weights.sum(), atol=0.02, rtol=0
    )


@pytest.mark.parametrize(
    "options",
    [
        {"callbacks": [lambda _, history: len(history.loss) == 4]},
        {"validation": lambda x: -x.weight.norm().item(), "validate_every": 4, "patience": 1},
    ],
    ids=["callback", "patience"],
)
def test_a_run_that_stops_early_has_the_shares_too(options, monkeypatch):
    def error():
        torch.manual_seed(0)
        model, (rows, labels, centres) = fastrbm.RBM(600, 8), clusters(600)
        assert len(fastrbm.fit(model, rows, epochs=12, progress=False, **options).loss) < 12
        return (shares(model, centres) - labels.bincount() / 512).abs().max()

    assert error() < 0.02
    monkeypatch.setattr(balance, "after_run", lambda *_: None)
    assert error() > 0.05


def test_the_balance_after_a_stop_leaves_the_checkpoint_as_it_was(tmp_path):
    def fitted(**options):
        torch.manual_seed(0)
        model, rows = fastrbm.RBM(200, 8), clusters(200, n=128)[0]
        # Probabilities are drawn afresh in the balancing pass.
        fastrbm.fit(model, rows.clamp(0.01, 0.99), epochs=12, progress=False, **options)
        return model

    stopped = fitted(checkpoint=tmp_path / "a", callbacks=[lambda _, x: len(x.loss) == 6])
    assert not torch.equal(stopped.hidden_bias, fastrbm.load(tmp_path / "a").hidden_bias)
    assert_identical(fitted(checkpoint=tmp_path / "a").state_dict(), fitted().state_dict())
    options = {"validation": lambda x: -x.weight.norm().item(), "validate_every": 6, "patience": 1}
    first, again = (fitted(checkpoint=tmp_path / "b", **options) for _ in range(2))
    assert_identical(first.state_dict(), again.state_dict())


def test_log_z_follows_the_balance_after_a_stop():
    torch.manual_seed(0)
    model, rows = fastrbm.RBM(100, 8), clusters(100, n=256)[0]
    unbalanced = []

    def stop(model, history):
        unbalanced.append(fastrbm.exact_log_z(model))
        return len(history.loss) == 4

    sampler = fastrbm.TrajectoryTempering()
    history = fastrbm.fit(model, rows, epochs=9, sampler=sampler, callbacks=[stop], progress=False)
    exact = fastrbm.exact_log_z(model)
    assert history.trajectory.log_z[-1] == history.log_z[-1]
    assert abs(history.log_z[-1] - exact) < 0.2 < abs(unbalanced[-1] - exact)


@pytest.mark.parametrize(
    ("kind", "width", "epochs"),
    [
        ("gaussian", 60, 12),
        pytest.param("binary", 60, 12, marks=pytest.mark.slow),
        pytest.param("slab", 60, 12, marks=pytest.mark.slow),
        pytest.param("flow", 30, 12, marks=pytest.mark.slow),
    ],
)
def test_a_recurrent_model_ends_with_the_datas_shares(kind, width, epochs):
    torch.manual_seed(1)
    centres = torch.rand(3, width).round() if kind == "binary" else 3 * torch.randn(3, width)
    x = markov_clusters(centres, kind == "binary", 0.8, 300, 8)[0]
    model = fastrbm.Recurrent(BASES[kind](width, 7), hidden_size=8)
    fastrbm.fit(model, x, epochs=epochs, progress=False)
    found, right = (shares_of(y, centres) for y in (model.sample(2000, n_frames=8), x))
    assert_close(found, right, atol=0.03, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_few_hidden_units_under_a_gru_keep_the_clusters_apart(seed):
    torch.manual_seed(seed)
    centres = torch.rand(3, 40).round()
    x = markov_clusters(centres, True, 0.8, 200, 8)[0]
    model = fastrbm.Recurrent(fastrbm.RBM(40, 6), hidden_size=8)
    fastrbm.fit(model, x, epochs=30, progress=False)
    assert_close(
        *(shares_of(y, centres) for y in (model.sample(1500, n_frames=8), x)), atol=0.03, rtol=0
    )


def test_ragged_and_weighted_sequences_are_balanced_with_a_frozen_readout():
    torch.manual_seed(0)
    rows, labels, centres = clusters(300, n=900)
    # Each sequence keeps to one cluster, which a GRU that does nothing cannot know.
    pieces = [(x, k) for k in range(3) for x in rows[labels == k].split(3 + k)]
    weights = torch.tensor([1.0, 3.0, 2.0])
    model = fastrbm.Recurrent(fastrbm.RBM(300, 8), hidden_size=2)
    model.readout.weight.requires_grad_(False).zero_()
    options = {"sample_weight": weights[[k for _, k in pieces]], "progress": False}
    fastrbm.fit(model, [x for x, _ in pieces], epochs=8, **options)
    assert not model.readout.weight.any()
    right = labels.bincount(weights[labels]) / weights[labels].sum()
    assert_close(shares(model.base, centres), right, atol=0.02, rtol=0)


def test_a_stream_keeps_its_clusters_shares_even_if_its_first_rows_are_of_one():
    torch.manual_seed(0)
    rows, labels, centres = clusters(200, n=1024)
    stream = RBMTransformer(8, random_state=0).partial_fit(rows[labels == 0][:8].numpy())
    for part in rows.repeat(3, 1).split(256):
        stream = pickle.loads(pickle.dumps(stream.partial_fit(part.numpy())))
    assert_close(shares(stream.model_.base, centres), labels.bincount() / 1024, atol=0.02, rtol=0)


@pytest.fixture(scope="module")
def lopsided():
    """A model whose clusters' odds are out by over a hundred nats."""
    torch.manual_seed(0)
    model, (rows, labels, centres) = fastrbm.RBM(2000, 8), clusters(2000)
    fastrbm.fit(model, rows, epochs=4, progress=False)
    with torch.no_grad():
        model.hidden_bias += 30 * (model(centres[2]) - model(centres[0]))
    return model, rows, labels, centres


def test_odds_that_are_far_out_are_set_right(lopsided):
    model, rows, labels, centres = lopsided
    assert shares(model, centres).max() > 0.999
    found = shares(balanced(copy.deepcopy(model), rows), centres)
    assert_close(found, labels.bincount() / 512, atol=0.01, rtol=0)


def test_frozen_biases_stay(lopsided):
    model = copy.deepcopy(lopsided[0])
    model.hidden_bias.requires_grad_(False)
    assert torch.equal(balanced(model, lopsided[1]).hidden_bias, lopsided[0].hidden_bias)


@pytest.mark.parametrize("n_hidden", [30, 60, 200])
def test_the_noise_of_the_sum_costs_a_right_model_no_likelihood(n_hidden):
    torch.manual_seed(0)
    model = fastrbm.RBM(12, n_hidden)
    model.weight.data.normal_(0, 0.5)
    rows = model.sample(20_000, steps=50)

    def score():
        return model.log_prob(rows, log_z=fastrbm.exact_log_z(model)).mean()

    before = score()
    balance.balance(model, rows[:512], lambda function: function(rows).mean(0), 4096)
    assert score() > before - 0.002
