"""Each continuous model after training in two dimensions, against quadrature."""

import functools
import math

import pytest
import torch
from oracle import FALSE_ALARM
from scipy import stats
from wrappers import CONTINUOUS, banana, fresh, likelihood, wandering

import fastrbm

KINDS = [*CONTINUOUS, *(f"rnn-{kind}" for kind in CONTINUOUS)]
PREFIX = torch.tensor([[[1.0, -0.5]]])

# The midpoint rule in t, for x = sinh(t). A block of 20 nodes is one cell of Pearson's test.
EDGES = torch.linspace(-4.5, 4.5, 361, dtype=torch.float64)
NODES, WIDTHS = (
    ((EDGES[1:] + EDGES[:-1]) / 2).sinh(),
    EDGES.diff() * ((EDGES[1:] + EDGES[:-1]) / 2).cosh(),
)


@functools.cache
def trained(kind):
    torch.manual_seed(1)
    data = wandering(256, 4) if "rnn" in kind else banana(1024)
    model = fresh(
        kind, 2, 3, hidden=(16, 16), activation="relu" if kind.endswith("slab") else "tanh"
    )
    fastrbm.fit(model, data, epochs=12, batch_size=len(data) // 8, progress=False)
    return model


@torch.no_grad()
def masses(kind):
    model, grid = trained(kind), torch.cartesian_prod(NODES, NODES).float()
    if "rnn" in kind:
        x = torch.cat([PREFIX.expand(len(grid), 1, 2), grid[:, None]], 1)
        log_prob = model.log_prob(x, log_z=model.exact_log_z(x[:1]).expand(len(x), 2))[:, 1]
    else:
        log_prob = model.log_prob(grid, log_z=fastrbm.exact_log_z(model))
    return log_prob.double().exp().view(360, 360) * WIDTHS[:, None] * WIDTHS


def p_value(samples, table):
    expected = len(samples) * table.view(18, 20, 18, 20).sum((1, 3)).flatten()
    cells = torch.bucketize(samples.double().asinh(), EDGES[20:-1:20].contiguous())
    observed = torch.bincount(18 * cells[:, 0] + cells[:, 1], minlength=len(expected))
    good = expected >= 30
    groups = torch.where(good, torch.arange(len(good)), expected.where(good, math.inf).argmin())
    observed, expected = (
        torch.bincount(groups, x.double(), len(good))[good] for x in (observed, expected)
    )
    return stats.chi2.sf(((observed - expected) ** 2 / expected).sum().item(), len(expected) - 1)


@pytest.mark.parametrize("kind", KINDS)
def test_the_density_integrates_to_1_and_the_samples_follow_it(kind):
    model, table = trained(kind), masses(kind)
    assert table.sum().item() == pytest.approx(1, abs=1e-3)
    if "rnn" in kind:
        samples = model.generate(PREFIX.expand(6000, 1, 2), n_frames=1, steps=300)[:, 0]
    else:
        samples = model.sample(6000, steps=300)
    assert p_value(samples, table) > FALSE_ALARM > p_value(1.15 * samples, table)

    held_out = wandering(500, 4) if "rnn" in kind else banana(2000)
    rows = held_out.reshape(-1, 2)
    gaussian = torch.distributions.MultivariateNormal(rows.mean(0), rows.T.cov())
    gain = likelihood(model, held_out) - gaussian.log_prob(rows).mean()
    # A few hidden units alone can follow neither the bend nor the mean of the next frame.
    assert gain > (0.4 if kind.startswith("flow") or kind.endswith("-gaussian") else -0.05)
