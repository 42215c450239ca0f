"""What a pickle and a model's memory keep of the training rows: their modes, and none of them."""

import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import fastrbm
from fastrbm.sklearn import RBMTransformer


def nearest_stored(estimator, rows):
    """The least mean gap from a row to any of the pickle, in the data's units or the model's."""
    found = []

    class Listing(pickle.Pickler):
        def reducer_override(self, x):
            if isinstance(x, torch.Tensor) and x.ndim == 2 and x.shape[1] == rows.shape[1]:
                assert x.untyped_storage().nbytes() == x.nbytes
                found.append(x.detach().double())
            return NotImplemented

    Listing(io.BytesIO()).dump(estimator)
    stored = torch.cat([*found, *map(estimator.model_.decode, found)])
    return torch.cdist(stored, torch.as_tensor(rows).double(), p=1).min().item() / rows.shape[1]


@pytest.mark.parametrize("n_rows", [20, 1100])
@pytest.mark.parametrize(
    "options", [{"visible": "bernoulli"}, {"n_components": (4, 3)}, {"flow": 8}], ids=str
)
def test_a_pickled_stream_holds_no_row(options, n_rows):
    rows = np.random.default_rng(0).normal(size=(n_rows, 60))
    rows = 1.0 * (rows > 0) if "visible" in options else rows
    estimator = RBMTransformer(**{"n_components": 4, "n_iter": 1, "batch_size": 400} | options)
    for part in np.split(rows, 2):
        assert nearest_stored(estimator.partial_fit(part), rows) > 0.1


def test_nor_does_it_where_chains_stay_at_their_rows():
    rows = torch.rand(200, 100).round().numpy()
    estimator = RBMTransformer(100, n_iter=0).fit(rows)
    with torch.no_grad():
        (base := estimator.model_.base).weight.copy_(30 * torch.eye(100))
        base.visible_bias.fill_(-15), base.hidden_bias.fill_(-15)
    assert nearest_stored(estimator.partial_fit(rows), rows) > 0.1


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_released_pickle_trades_its_rows_for_a_memory():
    file = next((Path(__file__).parents[1] / "stored/v1").glob("*gaussian*.partial_fit.pickle"))
    estimator = pickle.loads(file.read_bytes())
    assert estimator.model_.base.machine.modes is not None
    assert nearest_stored(estimator, estimator._recent.rows) > 1e-3


def test_a_stream_that_is_pickled_after_each_of_its_first_rows_gets_their_scale():
    rows = 5 + np.random.default_rng(0).normal(size=(8, 3)) * [1e-3, 1, 1e3]
    estimator = RBMTransformer(2)
    for row in rows:
        estimator = pickle.loads(pickle.dumps(estimator.partial_fit(row[None])))
    assert_allclose(estimator.model_.location, rows.mean(0))
    assert_allclose(estimator.model_.scale, rows.std(0))


def remembered(model, centres):
    """Whether each centre is where some remembered state leads."""
    means = (model.modes.float() @ model.weight.T + model.visible_bias).sigmoid()
    return (torch.cdist(means, centres, p=1).amin(0) < 0.2 * centres.shape[1]).tolist()


def around(centres, n):
    rows = centres.repeat(n // len(centres), 1)
    return (rows - (torch.rand_like(rows) < 0.02).float()).abs()


def test_a_stream_remembers_a_cluster_that_comes_late():
    centres, estimator = torch.rand(3, 60).round(), RBMTransformer(32, random_state=0)
    estimator.partial_fit(around(centres[:2], 600).numpy())
    assert remembered(estimator.model_.base, centres) == [True, True, False]
    for _ in range(4):
        estimator.partial_fit(around(centres, 600).numpy())
    assert remembered(estimator.model_.base, centres) == [True] * 3


def test_a_fit_on_other_rows_remembers_the_modes_that_survive_it():
    centres, model = torch.rand(3, 60).round(), fastrbm.RBM(60, 8)
    fastrbm.fit(model, around(centres, 300), epochs=10, progress=False)
    for _ in range(3):
        options = {"learning_rate": 1e-4, "jump": False, "progress": False}
        fastrbm.fit(model, around(centres[:1], 100), epochs=1, **options)
    assert remembered(model, centres) == [True] * 3 and len(model.modes) < 20
