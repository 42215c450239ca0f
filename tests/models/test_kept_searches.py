"""`sample` and `impute` search a model once, and again whenever it changes."""

import copy
import gc
import math
import pickle
import weakref

import pytest
import torch
from clustered import by_hand
from oracle import assert_identical

import fastrbm
from fastrbm.modes import enumeration, pool, search


@pytest.fixture
def searches(monkeypatch):
    calls, explore = [], search.explore
    monkeypatch.setattr(search, "explore", lambda *x, **y: calls.append(1) or explore(*x, **y))
    monkeypatch.setattr(enumeration, "MODEL_COST", 0)
    monkeypatch.setattr(enumeration, "ROW_COST", 0)
    return calls


def two_modes():
    """Nearly all off, or 9 times in 10 nearly all on."""
    model = fastrbm.RBM(30, 4).requires_grad_(False)
    model.weight.zero_()[:, 0] = 6
    model.visible_bias.fill_(-3)
    model.hidden_bias[0] = math.log(9) - 90
    return model


def results(model, rows):
    torch.manual_seed(0)
    return model.sample(20), model.impute(rows, torch.arange(rows.shape[1]) < 2)


@pytest.mark.parametrize("kind", ["GaussianDBM", "CategoricalRBM", "SpikeSlabRBM"])
def test_a_seeded_result_does_not_depend_on_earlier_calls(kind, searches):
    case = by_hand(kind, 1)
    size = len(pickle.dumps(case.model))
    with torch.inference_mode():
        first = results(case.model, case.rows[:1])
    case.model.sample(300)
    assert_identical(results(case.model, case.rows[:1]), first)
    assert len(searches) == 2 and abs(len(pickle.dumps(case.model)) - size) < 100


@pytest.mark.parametrize("has_pool", [True, False])
def test_a_change_through_data_is_followed(has_pool, searches, monkeypatch):
    if not has_pool:
        monkeypatch.setattr(pool, "fit", lambda *_: None)
    model, rows = two_modes(), torch.tensor([[1.0, 0.0] * 15])
    assert results(model, rows)[0].mean() > 0.7
    model.hidden_bias.data[0] -= 2 * math.log(9)
    after = results(model, rows)
    assert after[0].mean() < 0.3
    assert_identical(after, results(copy.deepcopy(model), rows))
    assert_identical(after, results(model, rows))
    assert len(searches) == 6


def test_another_memory_dtype_or_backend_gets_another_search(searches):
    model = two_modes()
    model.sample(1)
    model.modes = torch.ones(1, 4, dtype=torch.bool)
    model.sample(1)
    model.double().sample(1)
    with fastrbm.backend("reference"):
        model.sample(1)
    assert len(searches) == 4


@pytest.mark.parametrize("has_pool", [True, False])
def test_what_is_kept_does_not_keep_the_model_alive(has_pool, searches, monkeypatch):
    if not has_pool:
        monkeypatch.setattr(pool, "fit", lambda *_: None)
    model = two_modes().double()
    results(model, torch.ones(1, 30))
    storage = weakref.ref(model.weight.untyped_storage())
    assert storage() is not None
    del model
    gc.collect()
    assert storage() is None
