"""A flow's conditional law, in the coordinates where its chains move."""

import math

import clustered
import pytest
import torch
from torch.testing import assert_close

import fastrbm
from fastrbm.models.flow_chart import Chart


def random_flow(n, steps, spread=0.3):
    model = fastrbm.PIAF(fastrbm.GaussianRBM(n, 3), steps=steps, hidden=[2 * n])
    for parameter in model.requires_grad_(False).parameters():
        parameter.add_(spread * torch.randn_like(parameter))
    model.location.normal_(), model.scale.uniform_(0.5, 2)
    return model


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_the_chart_is_one_to_one_and_its_energy_counts_the_jacobian(steps):
    model, observed = random_flow(5, steps).double(), torch.tensor([[0, 1, 0, 1, 0]]) > 0
    row = torch.randn(1, 5).double()
    chart, free = Chart.of(model, row, observed), ~observed[0]
    rows = row.where(observed, torch.randn(6, 1, 5).double())
    u = chart.coordinates(rows)
    assert_close(chart.visible(u), rows)
    slopes = [torch.autograd.functional.jacobian(chart.coordinates, x)[0, free, 0] for x in rows]
    logs = torch.stack([x[:, free].slogdet()[1] for x in slopes])
    gaps = chart.energy(u)[:, 0] - model.free_energy(rows)[:, 0] - logs
    assert_close(gaps, gaps.mean().expand(6))


def test_all_the_chains_of_a_row_go_on_with_the_same_steps():
    """Steps that depend on where a chain is do not keep its law."""
    conditional = random_flow(3, 1).given(torch.zeros(2, 3), torch.zeros(2, 3) > 0)
    state = conditional.start(torch.randn(20, 8, 2, 3))
    path = conditional.path(conditional.statistics(state)[1].mean(0))
    (_, factor), _ = path.anneal(state, torch.linspace(0, 1, 3), None)
    assert path.factor.std(0).max() > 0.01 and (factor == factor[:1, :1]).all()


@pytest.mark.slow
def test_a_long_gap_in_a_wide_flow_gets_its_mean():
    """Steps in the columns themselves were 0.4 standard deviations off."""
    rows = torch.randn(1500, 40).cumsum(1) / 3 + torch.randn(1500, 40) / 3
    model = fastrbm.PIAF(fastrbm.GaussianRBM(40, 4), hidden=[40])
    fastrbm.fit(model, rows[1:], epochs=10, progress=False)
    model.requires_grad_(False)
    right = torch.cat([clustered.exact_rows(model, 10_000, rows[0, :2]) for _ in range(8)])
    filled = model.impute(rows[0].masked_fill(torch.arange(40) > 1, math.nan))
    assert ((filled - right.mean(0)) / rows.std(0)).abs().max() < 0.03


@pytest.mark.long
def test_a_flow_of_the_default_width_weighs_its_modes():
    centres = torch.tensor([[0.0, 0], [6, 1], [-6, 2]])
    rows = centres[torch.multinomial(torch.tensor([0.5, 0.3, 0.2]), 1000, True)]
    model = fastrbm.PIAF(fastrbm.GaussianRBM(2, 4))
    fastrbm.fit(model, rows + torch.randn(1000, 2), epochs=15, progress=False)
    line, seen = torch.linspace(-15, 15, 1501), torch.tensor([0.0, 1, 2])
    laws = (-model.free_energy(torch.cartesian_prod(line, seen))).view(-1, 3).softmax(0)
    filled = model.impute(torch.stack([seen * math.nan, seen], 1))[:, 0]
    assert (filled - line @ laws).abs().max() < 0.03 * rows[:, 0].std()


@pytest.mark.parametrize("steps", [1, 2])
def test_a_row_far_from_the_data_is_filled_and_spoils_no_other(steps):
    model, rows = random_flow(4, steps), torch.tensor([[1e6, 0, 0, 1], [0.5, 0, 0, 1]])
    rows[:, 1:3] = math.nan
    assert model.impute(rows, steps=20, sample=True).isfinite().all()
