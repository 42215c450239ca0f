"""A fresh model's start from the data's clusters, and the shares and likelihood it ends with."""

import math

import pytest
import torch
from oracle import assert_identical
from test_balance import shares
from torch.nn.functional import one_hot
from torch.testing import assert_close

import fastrbm
from fastrbm import RBM, GaussianRBM, SpikeSlabRBM
from fastrbm._domains import BINARY, REAL
from fastrbm.training import cluster_start, clusters


def centres_of(layout, count, width):
    """They are equally far apart, or in two far groups, or on a line."""
    if layout == "line":
        return 3 * torch.arange(count)[:, None] * torch.randn(width)
    groups = 5 * torch.randn(2 if layout == "nested" else count, width)
    return groups[torch.arange(count) % len(groups)] + 1.5 * torch.randn(count, width)


def mixture(layout, count, width, *, binary=False, n=512):
    """Return rows, their labels and the centres."""
    centres = centres_of(layout, count, width)
    labels = torch.multinomial(torch.linspace(3, 1, count), n, True)
    if not binary:
        return centres[labels] + torch.randn(n, width), labels, centres
    centres = (centres > 0).float()
    return (centres[labels] - (torch.rand(n, width) < 0.03).float()).abs(), labels, centres


def likelihood(model, rows):
    score = model.elbo if isinstance(model, fastrbm.GaussianDBM) else model.log_prob
    return score(rows, log_z=fastrbm.exact_log_z(model)).mean().item()


def stop(_, history):
    return len(history.loss) == 3


CASES = {
    "gaussian": (GaussianRBM, 60, 6, "even", 3, {}),
    "six": (GaussianRBM, 40, 8, "even", 6, {}),
    "nested": (GaussianRBM, 60, 8, "nested", 4, {}),
    "line": (GaussianRBM, 30, 6, "line", 5, {}),
    "slab": (SpikeSlabRBM, 60, 6, "even", 4, {}),
    "nested-bits": (RBM, 200, 8, "nested", 4, {}),
    "stopped": (RBM, 600, 8, "even", 3, {"epochs": 7, "callbacks": [stop]}),
    "trajectory": (RBM, 100, 8, "even", 6, {"epochs": 2, "sampler": fastrbm.TrajectoryTempering()}),
}


@pytest.mark.filterwarnings("error::fastrbm.TemperingWarning")
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(x, marks=pytest.mark.long) for x in range(1, 6))]
)
@pytest.mark.parametrize("case", CASES)
def test_fit_ends_with_the_shares_and_near_the_source(case, seed):
    torch.manual_seed(seed)
    kind, width, n_hidden, layout, count, options = CASES[case]
    model = kind(width, n_hidden)
    rows, labels, centres = mixture(layout, count, width, binary=kind is RBM)
    history = fastrbm.fit(model, rows, progress=False, **{"epochs": 4, **options})
    assert_close(shares(model, centres), labels.bincount() / 512, atol=0.03, rtol=0)
    entropy = 0.135 if kind is RBM else math.log(2 * math.pi * math.e) / 2
    assert likelihood(model, rows) > -width * (entropy + 0.05) - math.log(count)
    if history.log_z:
        assert history.log_z[-1] == pytest.approx(fastrbm.exact_log_z(model), abs=0.2)


@pytest.mark.parametrize("deep", [False, True], ids=["second fit", "pretrained"])
def test_later_steps_do_not_shake_tight_clusters_apart(deep):
    torch.manual_seed(0)
    rows, labels, centres = mixture("even", 3, 30, n=256)
    rows = rows + 5 * centres[labels]
    model = fastrbm.GaussianDBM([30, 6, 3]) if deep else GaussianRBM(30, 6)
    fastrbm.fit(
        model,
        rows,
        progress=False,
        **({"epochs": 0, "pretrain_epochs": 3} if deep else {"epochs": 3}),
    )
    before = likelihood(model, rows)
    fastrbm.fit(model, rows, epochs=3, progress=False)
    assert likelihood(model, rows) > before - 1 > -60


@pytest.mark.parametrize(
    ("layout", "count", "width", "binary"),
    [
        ("even", 3, 40, True),
        ("even", 12, 100, True),
        ("nested", 4, 60, False),
        ("line", 5, 30, False),
    ],
)
def test_the_partition_is_the_sources_despite_an_outlier(layout, count, width, binary):
    torch.manual_seed(0)
    rows, labels, _ = mixture(layout, count, width, binary=binary)
    rows[0] = 1 - rows[0]
    found = clusters.partition(rows.double(), BINARY if binary else REAL)
    overlaps = found @ one_hot(labels).double()
    assert len(found) == count and overlaps.amax(0).sum() == overlaps.amax(1).sum() > 0.98 * 512


def test_one_blob_and_equal_rows_are_one_cluster():
    torch.manual_seed(0)
    for rows in (torch.randn(512, 20), torch.rand(512, 2), torch.ones(20, 5), torch.eye(3)):
        assert len(clusters.partition(rows.double(), REAL)) == 1


@pytest.mark.parametrize(
    ("count", "width", "n_hidden", "noise", "reason"),
    [
        (6, 20, 3, 0, "few units"),
        (7, 2, 6, 0, "false modes"),  # In a plane, sums of edges lie beyond every cluster.
        (3, 400, 40, 60, "loose"),
        (3, 20, 4, 0, "no jumps"),
        (3, 20, 4, 0, "frozen"),
    ],
)
def test_otherwise_the_start_is_the_random_one(count, width, n_hidden, noise, reason, monkeypatch):
    def fitted():
        torch.manual_seed(0)
        rows, labels, centres = mixture("even", count, width, n=320)
        rows = rows + 5 * centres[labels] + noise * torch.randn_like(rows)
        assert len(clusters.partition(rows.double(), REAL)) == count
        model = GaussianRBM(width, n_hidden)
        model.hidden_bias.requires_grad_(reason != "frozen")
        fastrbm.fit(model, rows, epochs=1, jump=reason != "no jumps", progress=False)
        return model.state_dict()

    found = fitted()
    monkeypatch.setattr(cluster_start, "applies", lambda _: False)
    assert_identical(found, fitted())


def test_a_fixed_variance_stays_and_a_constant_column_keeps_its_floor():
    torch.manual_seed(0)
    rows, labels, centres = mixture("even", 3, 20, n=256)
    rows[:, 0] = centres[:, 0] = 7
    fixed, learned = GaussianRBM(20, 4, learn_variance=False), GaussianRBM(20, 4)
    for model in (fixed, learned):
        fastrbm.fit(model, rows, epochs=2, progress=False)
        assert_close(shares(model, centres), labels.bincount() / 256, atol=0.03, rtol=0)
    assert not fixed.log_variance.any() and learned.log_variance[0] > 2 * math.log(0.01)


@pytest.mark.parametrize("kind", [GaussianRBM, SpikeSlabRBM])
def test_a_resumed_run_keeps_the_length_of_its_steps(kind, tmp_path):
    def fitted(**options):
        torch.manual_seed(0)
        model, rows = kind(20, 4), mixture("even", 3, 20, n=64)[0]
        fastrbm.fit(model, rows, epochs=5, progress=False, **options)
        return model.state_dict()

    fitted(checkpoint=tmp_path / "run", callbacks=[stop])
    assert_identical(fitted(checkpoint=tmp_path / "run"), fitted())


@pytest.mark.parametrize("seed", [4, 6])
def test_categories_in_a_gaussian_model_beat_independent_units(seed):
    """From their clusters, the variance of a rare category's column collapsed."""
    torch.manual_seed(seed)
    labels = torch.randint(3, (3000,))
    values = torch.randint(5, (3, 3))[labels]
    values = values.where(torch.rand(3000, 3) > 0.1, torch.randint(5, (3000, 3)))
    train, test = one_hot(values, 5).flatten(1).float().split([200, 2800])
    fastrbm.fit(model := GaussianRBM(15, 8), train, epochs=8, progress=False)
    independent = torch.distributions.Normal(train.mean(0), train.std(0)).log_prob(test)
    assert likelihood(model, test) > independent.sum(1).mean()


def test_a_few_copies_of_a_row_do_not_go_into_the_weights():
    rows, model = mixture("even", 3, 20, n=300)[0], GaussianRBM(20, 8)
    rows[:9] = secret = 8 * torch.randn(20)
    fastrbm.fit(model, rows, epochs=1, progress=False)
    decoded = model.visible_bias + model(secret).round() @ model.weight.T
    assert (decoded - secret).square().mean().sqrt() > 3
