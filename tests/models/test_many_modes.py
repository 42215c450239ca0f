"""Fits to many clusters, whose hidden states are mostly modes of their own, against enumeration."""

import math

import pytest
import torch

import fastrbm
from fastrbm.modes import enumeration


@pytest.mark.parametrize(
    ("kind", "n_visible", "n_hidden"),
    [
        ("GaussianRBM", 50, 14),
        ("RBM", 200, 14),
        pytest.param("RBM", 100, 17, marks=pytest.mark.slow),
    ],
)
def test_a_few_observed_values_give_the_means_of_enumeration(
    kind, n_visible, n_hidden, monkeypatch
):
    centres = torch.randn(30, n_visible)[torch.randint(30, (660,))]
    rows = 5 * centres + torch.randn_like(centres)
    if kind == "RBM":
        rows = ((centres > 0) ^ (torch.rand_like(centres) < 0.03)).float()
    model = getattr(fastrbm, kind)(n_visible, n_hidden)
    fastrbm.fit(model, rows[20:], epochs=30, progress=False)
    gappy = rows[:20].masked_fill(torch.rand(20, n_visible) > 6 / n_visible, math.nan)
    monkeypatch.setattr(enumeration, "ROW_COST", 2**30)
    exact = model.impute(gappy)
    monkeypatch.setattr(enumeration, "ROW_COST", 0)
    errors = (model.impute(gappy) - exact) / (1 if kind == "RBM" else rows.std(0))
    assert 0 < errors.abs().max() < 0.03


def test_a_rare_far_mode_counts_in_a_mean_over_very_many_states():
    """The first unit is on once in 200 times, and moves the first column by 200 of its spreads."""
    model = fastrbm.GaussianRBM(3, 40).requires_grad_(False)
    model.weight.normal_(0, 0.2)[0] = 0
    model.weight[:, 0] = torch.tensor([200.0, 0, 0])
    model.hidden_bias[0] = math.log(1 / 199) - 200**2 / 2
    rows = torch.tensor([[math.nan, 0.0, math.nan], [math.nan, 1.0, -1.0]])
    assert (model.impute(rows)[:, 0] - 1).abs().max() < 0.03 * 200 * math.sqrt(0.005)
