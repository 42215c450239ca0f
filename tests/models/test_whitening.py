"""Short steps along the data's leading principal components."""

import copy

import pytest
import torch
from torch.testing import assert_close

import fastrbm
from fastrbm._domains import BINARY
from fastrbm.training import whitening


def two_clusters(n_rows=200, n_columns=40):
    return ((torch.rand(n_rows, 1) < 0.5) ^ (torch.rand(n_rows, n_columns) < 0.1)).float()


def shortening(rows):
    found = whitening.shrinkage(rows, BINARY, torch.ones(rows.shape[1]))
    return torch.eye(rows.shape[1]) - found.T @ found


def test_each_leading_component_shrinks_by_its_variance():
    rows = two_clusters()
    variances, axes = (x.flip(-1) for x in torch.linalg.eigh(rows.T.cov(correction=0)))
    factors = (max(variances[8], rows.var(0, correction=0).max()) / variances).clamp(max=1) ** 0.75
    assert_close(shortening(rows), axes * factors @ axes.T, atol=1e-4, rtol=0)
    assert factors[0] < 0.1


@pytest.mark.parametrize(
    "rows", [torch.ones(1, 5), torch.ones(9, 5), torch.eye(2), torch.eye(3)[:, :1]]
)
def test_no_direction_stops_in_data_of_few_dimensions(rows):
    factors = torch.linalg.eigvalsh(shortening(rows))
    assert factors.min() > 0.5 and factors.max() < 1.001


@pytest.mark.parametrize("kind", [fastrbm.RBM, fastrbm.GaussianRBM])
def test_a_step_is_the_centred_one_shortened(kind, random_start):
    rows, start, steps = two_clusters(), kind(40, 3), []
    scale = torch.ones(40) if kind is fastrbm.RBM else torch.logspace(-2, 2, 40)
    spread = scale if kind is fastrbm.RBM else scale * rows.std(0, correction=0)
    fastrbm.fit(start, rows * scale, epochs=1, learning_rate=1e-6, progress=False)
    start.weight.data[0, 0] = 1  # Now fit goes on from it.
    for gradient in ("centred", "whitened"):
        model, generator = copy.deepcopy(start), torch.Generator().manual_seed(0)
        options = {"batch_size": 200, "generator": generator, "progress": False}
        fastrbm.fit(model, rows * scale, epochs=1, gradient=gradient, **options)
        steps.append((model.weight - start.weight).detach() / spread[:, None])
    assert_close(steps[1], shortening(rows * scale / spread) @ steps[0], atol=1e-4, rtol=0)
    assert (steps[1] - steps[0]).abs().max() > 1e-3
