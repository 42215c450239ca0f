import copy
import functools
import itertools
import math
import pickle
from unittest.mock import Mock

import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose, assert_array_equal
from oracle import Z_LIMIT, assert_identical, z_score
from rbms import two_clusters
from scipy.special import expit
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.neural_network import BernoulliRBM
from sklearn.utils import estimator_checks

import fastrbm
from fastrbm import _ranks
from fastrbm.sklearn import RBMTransformer

KINDS = {
    "binary": {},
    "deep-binary": {"n_components": (4, 3)},
    "gaussian": {},
    "deep-gaussian": {"n_components": (4, 3)},
    "slab": {"visible": "spike-slab"},
    "flow-gaussian": {"flow": (8, 8)},
    "flow-slab": {"flow": 8, "visible": "spike-slab"},
}
CLASSES = [
    "RBM",
    "DBM",
    "GaussianRBM",
    "GaussianDBM",
    "SpikeSlabRBM",
    "GaussianRBM",
    "SpikeSlabRBM",
]
CHEAP = {"persistent": False, "sampler": fastrbm.Gibbs()}
UNITS = np.array([1e-3, 1, 1e4])

# The log-likelihoods of the sources of `rows_for`
BINARY = -math.log(2) + 12 * (0.05 * math.log(0.05) + 0.95 * math.log(0.95))
REAL = -math.log(2) - 1.5 * math.log(2 * math.pi * math.e) - np.log(UNITS).sum()


def rows_for(kind, n):
    if "binary" in kind:
        return two_clusters(n).double().numpy()
    return UNITS * (1e6 + (torch.randn(n, 3) + 6 * (torch.rand(n, 1) < 0.5)).double().numpy())


def made(kind="binary", **options):
    defaults = {"n_components": 4, "n_iter": 2, "random_state": 0, "fit_options": CHEAP}
    return RBMTransformer(**(defaults | KINDS[kind] | options))


@functools.cache
def fitted(kind):
    torch.manual_seed(0)
    return made(kind).fit(rows := rows_for(kind, 64)), rows


def slow(kinds):
    return [pytest.param(kind, marks=pytest.mark.slow) for kind in kinds]


@pytest.mark.parametrize("kind", ["cheap", *slow(list(KINDS)[2:])])
def test_every_check_of_scikit_learn_passes(kind, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    estimator = made(n_iter=1, batch_size=200) if kind == "cheap" else made(kind, fit_options=None)
    results = estimator_checks.check_estimator(estimator)
    assert len(results) > 40 and {result["status"] for result in results} == {"passed"}


@pytest.mark.parametrize(
    "name",
    [
        "check_dataframe_column_names_consistency",
        "check_get_feature_names_out_error",
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
        "check_set_output_transform_pandas",
    ],
)
@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
def test_the_checks_of_names_and_data_frames_pass_too(name):
    getattr(estimator_checks, name)("RBMTransformer", made(n_iter=1, batch_size=200))


@pytest.mark.parametrize(("kind", "name"), [*zip(KINDS, CLASSES, strict=True)])
def test_each_kind_is_chosen_and_treats_a_row_alike_alone_and_in_any_form(kind, name):
    estimator, rows = fitted(kind)
    base = estimator.model_.base
    assert type(base.machine).__name__ == name and isinstance(base, fastrbm.PIAF) == (
        "flow" in kind
    )
    assert len(estimator.get_feature_names_out()) == (3 if "deep" in kind else 4)
    for method in (estimator.transform, estimator.score_samples):
        assert_allclose(method(rows[5:6]), method(rows)[5:6], rtol=1e-12)
        assert_array_equal(method(scipy.sparse.csc_array(rows)), method(rows))
    assert estimator.score(rows) == estimator.score_samples(rows).mean()
    assert hasattr(estimator, "gibbs") == ("deep" not in kind)
    assert hasattr(estimator, "components_") == (kind in ("binary", "gaussian"))


@pytest.mark.parametrize("kind", ["binary", "deep-binary"])
def test_binary_scores_are_log_probabilities_or_bounds_on_them(kind):
    total = np.exp(fitted(kind)[0].score_samples([*itertools.product([0, 1], repeat=12)])).sum()
    assert 0.5 < total < 1 if "deep" in kind else total == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("kind", ["gaussian", "flow-slab"])
def test_real_scores_are_a_density_in_the_datas_units(kind):
    estimator = made(kind).fit(1000 + 50 * torch.randn(64, 1).numpy())
    assert np.exp(estimator.score_samples(np.arange(2000)[:, None])).sum() == pytest.approx(1, 1e-4)


def test_a_large_model_anneals_once_until_it_changes(monkeypatch):
    rows, calls, ais = rows_for("gaussian", 64)[:, :1], [], fastrbm.ais
    monkeypatch.setattr(fastrbm, "ais", lambda *x, **y: calls.append(y) or ais(*x, **y))
    estimator = made(n_components=30, ais_options={"n_steps": 200}).fit(rows)
    twin, grid = copy.deepcopy(estimator), rows.mean() + 1e-4 * np.arange(-300, 300)[:, None]
    scores = estimator.score_samples(grid)
    assert 1e-4 * np.exp(scores).sum() == pytest.approx(1, abs=0.05)
    assert_allclose(estimator.score_samples(grid[:1]), scores[:1], rtol=1e-12)
    assert len(calls) == 1 and calls[0]["distributed"] is False
    assert_array_equal(twin.score_samples(grid), scores)
    estimator.model_.base.hidden_bias.data += 0.5
    assert 1e-4 * np.exp(estimator.score_samples(grid)).sum() == pytest.approx(1, abs=0.1)


def test_bernoulli_rbms_arguments_give_a_better_model_than_its_own():
    train, test = rows_for("binary", 300), rows_for("binary", 5000)
    theirs = BernoulliRBM(4, n_iter=5, random_state=0).fit(train)
    imported = fastrbm.RBM.from_sklearn(theirs).requires_grad_(False)
    assert_allclose(imported(test), theirs.transform(test), rtol=1e-12)
    assert_allclose(imported.free_energy(test), theirs._free_energy(test), rtol=1e-12)
    ours = RBMTransformer(**theirs.get_params()).fit(train)
    baseline = imported.log_prob(test, log_z=fastrbm.exact_log_z(imported)).mean().item()
    assert ours.score(test) > max(baseline, BINARY - 0.4)
    assert_allclose(fastrbm.RBM.from_sklearn(ours)(test).detach(), ours.transform(test))


def test_the_learning_rate_is_a_ceiling():
    def rates(rate):
        estimator = made(learning_rate=rate, n_iter=5, batch_size=64)
        return estimator.fit(fitted("binary")[1]).history_.learning_rate

    assert max(rates(0.01)) == pytest.approx(0.01) and rates(1e6) == rates(10)


def test_a_gaussian_rbms_attributes_and_sweeps_are_in_the_datas_units():
    estimator, rows = copy.deepcopy(fitted("gaussian"))
    field = rows @ estimator.components_.T + estimator.intercept_hidden_
    assert_allclose(expit(field), estimator.transform(rows), atol=1e-5)
    machine = estimator.model_.base.requires_grad_(False)
    machine.hidden_bias.fill_(-1000)
    noise = torch.from_numpy(estimator.gibbs(rows.repeat(200, 0)) - estimator.intercept_visible_)
    variance = machine.log_variance.exp() * torch.from_numpy(rows.var(0))
    assert z_score(noise**2, variance).abs().max() < Z_LIMIT


def test_gibbs_is_one_sweep_of_bernoulli_rbm():
    estimator, rows = fitted("binary")
    states = np.array([*itertools.product([0, 1], repeat=4)])
    chances = np.abs(1 - states - estimator.transform(rows[:1])).prod(1)
    means = chances @ expit(states @ estimator.components_ + estimator.intercept_visible_)
    after = estimator.gibbs(rows[:1].repeat(20_000, 0))
    assert z_score(torch.tensor(after).double(), torch.tensor(means)).abs().max() < Z_LIMIT
    assert after.dtype == bool and estimator.gibbs(rows[0]).shape == (12,)


def shortfall_of_a_stream(kind, n_batches):
    estimator = made(kind)
    for batch in np.split(rows_for(kind, 5 * n_batches), n_batches):
        estimator.partial_fit(batch)
    return (BINARY if "binary" in kind else REAL) - estimator.score(rows_for(kind, 5000))


@pytest.mark.parametrize("kind", ["binary", "gaussian"])
def test_a_short_stream_of_small_batches_learns(kind):
    # The best independent units are 5.2 nats below the binary source, and 2.8 below the real one.
    assert 0 < shortfall_of_a_stream(kind, 100) < 1.5


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.long
def test_a_long_stream_comes_near_its_source(kind):
    assert -0.1 < shortfall_of_a_stream(kind, 600) < (1 if kind == "slab" else 0.4)


@pytest.mark.parametrize("kind", ["binary", "deep-gaussian", "flow-slab"])
def test_a_pickled_stream_goes_on_and_leaves_torchs_random_state_alone(kind):
    rows, before = rows_for(kind, 96), torch.get_rng_state()
    first = made(kind, n_iter=1, batch_size=64).partial_fit(rows[:1]).partial_fit(rows[1:64])
    second, third = (pickle.loads(pickle.dumps(first)) for _ in range(2))
    optimisers = (x._stream.step.optimiser_state() for x in (first, second))
    assert_identical(*optimisers)
    assert (start := first.score(rows)) == second.score(rows)
    third.partial_fit(rows[64:]).partial_fit(rows[:9])
    with torch.no_grad(), torch.autocast("cpu"):
        second.partial_fit(scipy.sparse.csr_array(rows[64:])).partial_fit(rows[:9])
    assert start != third.score(rows) == second.score(rows)
    assert clone(first).fit(rows).score(rows) == second.fit(rows).score(rows)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.filterwarnings("ignore::fastrbm.AISWarning")
def test_under_torchrun_each_process_works_alone(monkeypatch):
    def results():
        estimator = made(n_components=(21, 2), n_iter=1, ais_options={"n_steps": 20})
        return estimator.fit(rows).partial_fit(rows).score_samples(rows)

    rows = rows_for("gaussian", 16)
    expected = results()
    monkeypatch.setattr(_ranks, "launched", lambda: (1, 2, 1))
    monkeypatch.setattr(torch.distributed, "init_process_group", Mock(side_effect=EOFError))
    with pytest.raises(EOFError):
        fastrbm.fit(fastrbm.GaussianRBM(3, 2), rows, epochs=1)
    assert_array_equal(results(), expected)


@pytest.mark.parametrize("scale", [1e12, 1e25])
def test_a_stream_goes_on_from_a_fitted_model_and_survives_a_wild_batch(scale):
    estimator, rows = copy.deepcopy(fitted("gaussian"))
    before = estimator.score(rows)
    assert 0 < abs(estimator.partial_fit(rows[:8]).score(rows) - before) < 0.01
    before = estimator.score(rows)
    with pytest.raises(RuntimeError, match="diverged at step 10"):
        estimator.partial_fit(scale * rows)
    assert estimator.score(rows) == before
    assert 0 < abs(estimator.partial_fit(rows[:8]).score(rows) - before) < 0.01


@pytest.mark.parametrize("kind", ["binary", "gaussian", "flow-slab"])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_constant_columns_leave_the_score_finite(kind, method):
    rows = rows_for(kind, 32)
    rows[:, :2] = [0, 1 if kind == "binary" else 0.1]
    assert math.isfinite(getattr(made(kind), method)(rows).score(rows))


@pytest.mark.parametrize("convert", [np.bool_, np.uint8, np.float32, scipy.sparse.csr_matrix])
def test_any_form_of_the_rows_trains_the_same_model(convert, capsys):
    estimator, rows = fitted("binary")
    assert_array_equal(made(verbose=1).fit(convert(rows)).components_, estimator.components_)
    assert "8/8" in capsys.readouterr().err


def test_rounding_past_1_is_still_bernoulli():
    rows = fitted("binary")[1] * (1 + 1e-7)
    assert made().fit(rows).score(rows) == fitted("binary")[0].score(rows)
    assert made().fit(2 * rows).visible_ == "gaussian"


def test_the_model_keeps_the_columns_names_and_can_be_saved_and_drawn(tmp_path):
    import pandas as pd

    table = pd.DataFrame(rows_for("gaussian", 32), columns=["a", "b", "c"])
    estimator = made().set_output(transform="pandas").fit(table)
    fastrbm.save(estimator.model_, tmp_path / "model.safetensors")
    model, features = fastrbm.load(tmp_path / "model.safetensors"), estimator.transform(table)
    assert model.columns == ("a", "b", "c") and features.columns[3] == "rbmtransformer3"
    assert_allclose(model(table).detach(), features, atol=1e-6)
    assert fastrbm.plots.filters(estimator).axes[0].get_xticklabels()[2].get_text() == "c"


@pytest.mark.parametrize("method", ["fit", "partial_fit", "score_samples", "gibbs"])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        (255, 'from 0 to 255. Divide by 255.*visible="gaussian"'),
        (np.nan, "row 7, column 2 is NaN"),
        (np.inf, "row 7, column 2 is inf"),
    ],
)
def test_a_bad_value_is_named_and_the_model_stays(method, value, message):
    estimator, rows = copy.deepcopy(fitted("binary"))
    rows[7, 2] = value
    with pytest.raises(ValueError, match=message):
        getattr(estimator.set_params(visible="bernoulli"), method)(rows)
    assert_array_equal(estimator.components_, fitted("binary")[0].components_)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_components": 0}, "n_components must be at least 1"),
        ({"n_components": ()}, "at least one layer"),
        ({"n_components": (3, 2), "flow": 4}, "takes one n_components"),
        ({"visible": "bernoulli", "flow": 4}, "needs real visibles"),
        ({"visible": "binary"}, "visible must be one of"),
        ({"learning_rate": 0}, "learning_rate"),
        ({"batch_size": 0}, "batch_size"),
        ({"device": "cuda:99"}, "cuda:99 cannot be used"),
    ],
)
def test_a_bad_parameter_is_named_and_nothing_is_fitted(method, options, message):
    estimator = made(**options)
    with pytest.raises(ValueError, match=message):
        getattr(estimator, method)(np.eye(3))
    with pytest.raises(NotFittedError):
        estimator.transform(np.eye(3))


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_real_hidden_units_are_learned_at_a_variance_of_1(method):
    rows = two_clusters(1600, 12).numpy()
    model = RBMTransformer(2, hidden_units="drelu", n_iter=3, batch_size=32, random_state=0)
    for _ in range(1 if method == "fit" else 4):
        model = pickle.loads(pickle.dumps(getattr(model, method)(rows)))
    assert model.score(rows) > BINARY - 0.6
    assert 0.5 < model.transform(rows).var(0).max() < 1.1


@pytest.mark.parametrize(
    ("options", "message"),
    [({"n_components": (3, 2)}, "needs an RBM"), ({"visible": "gaussian"}, "make Z infinite")],
)
def test_real_hidden_units_need_an_rbm_of_bounded_visibles(options, message):
    with pytest.raises(ValueError, match=message):
        RBMTransformer(hidden_units="drelu", **options).fit(np.eye(6))
