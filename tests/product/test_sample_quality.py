import itertools
import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import fastrbm
from fastrbm import plots, sample_quality
from fastrbm.quality import distances, moments, neighbours


def draw(kind, n, width=5):
    """Return correlated rows, and their number of categories."""
    x = torch.randn(n, width, dtype=torch.float64) + torch.randn(n, 1)
    if kind == "categorical":
        return x.round().long() % 3, 3
    return {"binary": x > 0.3, "spin": x.sign().to(torch.int8), "real": x + 1e6}[kind], None


def coded(rows, n_categories):
    rows = rows.numpy()
    return np.eye(n_categories)[rows].reshape(len(rows), -1) if n_categories else rows.astype(float)


KINDS = pytest.mark.parametrize("kind", ["binary", "spin", "real", "categorical"])


@KINDS
def test_moments_are_those_of_numpy_in_pieces_of_any_size(kind, monkeypatch):
    monkeypatch.setattr(moments, "_PIECE", 19)
    monkeypatch.setattr(fastrbm._data, "chunks", lambda rows: rows.split(7))
    (samples, q), (data, _), weight = draw(kind, 30), draw(kind, 50), torch.rand(50).double()
    weight[3] = 0
    found = sample_quality(samples, data, n_categories=q, data_weight=weight)
    x, y, size = coded(samples, q), coded(data, q), q or 1
    means = np.array([x.mean(0), np.average(y, 0, weight.numpy())])
    full = np.array([np.cov(x.T, ddof=0), np.cov(y.T, ddof=0, aweights=weight.numpy())])
    sites = full.reshape(2, 5, size, 5, size).swapaxes(2, 3)
    pairs = sites[:, *np.triu_indices(5, kind != "real")].reshape(2, -1)
    assert_allclose(found.means, means, rtol=1e-12)
    assert_allclose(found.covariances, pairs, atol=1e-12)
    for name, (ours, theirs) in (("mean", means), ("covariance", pairs)):
        error = np.sqrt(np.mean((ours - theirs) ** 2))
        assert getattr(found, f"{name}_error") == pytest.approx(error)
        correlation = np.corrcoef(ours, theirs)[0, 1]
        assert getattr(found, f"{name}_correlation") == pytest.approx(correlation)
    assert found.covariance_slope == pytest.approx(np.polyfit(pairs[1], pairs[0], 1)[0])

    monkeypatch.setattr(moments, "_MOST_KEPT", 4)
    fewer = sample_quality(samples, data, n_categories=q, data_weight=weight)
    assert fewer.covariance_correlation == found.covariance_correlation
    assert {*map(tuple, fewer.covariances.T.tolist())} < {*map(tuple, found.covariances.T.tolist())}


@KINDS
def test_neighbours_are_those_of_a_search_row_by_row(kind, monkeypatch):
    monkeypatch.setattr(neighbours, "_TILE", 7)
    monkeypatch.setattr(distances, "TILE_COLUMNS", 7)
    rows, q = draw(kind, 30)
    pooled = rows[torch.randint(30, (50,))]  # With duplicates, so that real rows tie too
    x, expected = coded(pooled, q), []
    for i in range(50):
        gaps = {j: ((x[i] - x[j]) ** 2).sum() for j in range(50) if j % 25 != i % 25}
        nearest = [j for j in gaps if gaps[j] == min(gaps.values())]
        expected.append(np.mean([j // 25 == i // 25 for j in nearest]))
    assert_allclose(neighbours._own_shares(pooled, bool(q)), expected)


def test_over_every_split_of_tied_rows_the_accuracy_is_exactly_a_half():
    rows = torch.tensor([[0, 0], [0, 0], [0, 0], [0, 1], [1, 1], [2, 2]], dtype=torch.uint8)
    orders = itertools.permutations(range(6))
    shares = torch.stack([neighbours._own_shares(rows[[*order]], True) for order in orders])
    assert_allclose(shares.mean(0), 0.5)


@KINDS
@pytest.mark.parametrize("sizes", [(900, 900), (300, 1500), (1500, 300)])
def test_two_draws_of_one_law_give_a_half(kind, sizes):
    (samples, q), (data, _) = (draw(kind, n) for n in sizes)
    found = sample_quality(samples, data, n_categories=q)
    # The standard deviation is at most 0.02.
    assert_allclose([found.sample_accuracy, found.data_accuracy], 0.5, atol=0.1)
    assert found.n_compared == min(sizes)


def test_the_halves_tell_copies_from_collapse_and_from_another_law():
    data = torch.randn(200, 6, dtype=torch.float64)
    copied = sample_quality(data.float(), data)
    assert copied.adversarial_accuracy < 0.05 and copied.copies == 1
    assert copied.covariance_slope == pytest.approx(1)
    blurred = sample_quality(data + 1e-3 * torch.randn(200, 6), data)
    assert blurred.adversarial_accuracy < 0.05 and blurred.copies == 0
    apart = sample_quality(data + 100, data)
    assert apart.adversarial_accuracy == 1 and apart.mean_error == pytest.approx(100)
    # Every sample is next to another, and nearer to most of the data than that is to itself.
    wide = torch.randn(200, 100)
    collapsed = sample_quality(1e-3 * torch.randn(200, 100), wide)
    assert (collapsed.sample_accuracy, collapsed.data_accuracy) == (1, 0)
    assert sample_quality(torch.cat([data[:5], -data[:15]]), data).copies == 0.25


def test_weights_make_biased_data_stand_for_the_samples_law():
    samples, data = torch.rand(1500, 4) < 0.5, torch.rand(4000, 4) < 0.5
    data[:, 0] = torch.rand(4000) < 0.9
    assert sample_quality(samples, data).adversarial_accuracy > 0.58
    found = sample_quality(samples, data, data_weight=torch.where(data[:, 0], 1, 9))
    assert abs(found.adversarial_accuracy - 0.5) < 0.02 and 700 < found.n_compared < 900


def test_many_categories_and_sites_do_not_wrap():
    first = torch.zeros(600, 2, dtype=torch.int32)
    assert distances.mismatches(first, first + torch.tensor([0, 256])).tolist() == [[0, 600]] * 2
    found = sample_quality([[0, 299]] * 2, [[256, 43]] * 2, n_categories=300)
    assert (found.copies, found.adversarial_accuracy) == (0, 1)
    assert found.means.nonzero()[:, 1].tolist() == [0, 599, 256, 343]


def test_what_is_not_defined_is_nan_and_a_generator_repeats_the_rest():
    found = sample_quality(torch.ones(4, 1), torch.ones(9, 1))
    assert math.isnan(found.mean_correlation) and math.isnan(found.covariance_error)
    assert (found.mean_error, found.adversarial_accuracy) == (0, 0.5)
    assert not len(plots.moments(found).axes[1].collections[0].get_offsets())
    x, y = torch.randn(20, 2), torch.randn(50, 2)
    a, b, c = (sample_quality(x, y, generator=torch.Generator().manual_seed(i)) for i in (1, 1, 2))
    assert repr(a) == repr(b) != repr(c)


@pytest.mark.parametrize("function", [sample_quality, plots.pca_overlay])
@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([[0, 1]], {}, "2 or more rows"),
        ([[0], [1]], {}, "1 columns, but data has 2"),
        ([[0, 1], [math.nan, 0]], {}, "row 1, column 0 is nan"),
        ([[0, 1], [1, 3]], {"n_categories": 3}, "0 to 2, but row 1, column 1 is 3"),
        ([[0, 0.5], [1, 1]], {"n_categories": 3}, "row 0, column 1 is 0.5"),
        (np.eye(2), {"data_weight": [1, 1, 1]}, "each of the 2 rows"),
        (np.eye(2), {"data_weight": [1, -1]}, "for row 1 it is -1"),
        (np.eye(2), {"data_weight": [1, 0]}, "at least 2 rows"),
    ],
)
def test_bad_rows_are_named(function, samples, options, message):
    with pytest.raises(ValueError, match=message):
        function(samples, np.eye(2), **options)


@pytest.mark.parametrize("kind", ["real", "categorical"])
def test_the_overlay_projects_both_sets_on_the_datas_components(kind):
    (samples, q), (data, _) = draw(kind, 30, 6), draw(kind, 60, 6)
    before = torch.get_rng_state()
    main = plots.pca_overlay(samples, data, n_categories=q, components=(3, 1)).axes[2]
    assert torch.get_rng_state().equal(before)
    x, y = coded(samples, q), coded(data, q)
    _, spreads, directions = np.linalg.svd(y - y.mean(0))
    for rows, dots in zip((y, x), main.collections, strict=True):
        expected = (rows - y.mean(0)) @ directions[[2, 0]].T
        assert_allclose(np.sort(abs(dots.get_offsets()), 0), np.sort(abs(expected), 0), atol=1e-7)
    assert f"component 1 ({spreads[0] ** 2 / (spreads**2).sum():.1%}" in main.get_ylabel()
    with pytest.raises(ValueError, match="number 50, but 60 rows"):
        plots.pca_overlay(samples, data, n_categories=q, components=(1, 50))


def test_the_moments_plot_has_the_data_across_and_the_samples_up():
    found = sample_quality(torch.randn(9, 3), torch.randn(9, 3))
    for ax, values in zip(plots.moments(found).axes, (found.means, found.covariances), strict=True):
        assert_array_equal(ax.collections[0].get_offsets(), values.flip(0).T)
    with pytest.raises(TypeError, match="sample_quality returned"):
        plots.moments(0.5)
