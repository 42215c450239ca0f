"""The command and the transformer when they are given no epochs."""

import os
import pickle
import re

import numpy as np
import pytest
import small_files

import fastrbm
from fastrbm.training import trials
from fastrbm.training.rates import Schedule

run, base = small_files.run, small_files.base  # Fixtures

_RANDOM = np.random.default_rng(0)
CLUSTERS = (np.arange(12) % 2 == _RANDOM.integers(2, size=(100, 1))) ^ (
    _RANDOM.random((100, 12)) < 0.1
)


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(trials, "_WORK_PER_ROOT", 0)
    monkeypatch.setattr(trials, "_LEAST_WORK", 80)


def test_train_reports_its_score_beside_that_of_independent_units(run):
    np.save("rows.npy", CLUSTERS)
    said = run("train rows.npy -o new --hidden 4 --plot curves.svg").err
    scores = re.search(r"held out: (\S+), and independent units (\S+); chose \d+ epochs", said)
    history = fastrbm.load_metadata("new")["history"]
    assert scores.groups() == (f"{history['held_out']:.3f}", f"{history['independent']:.3f}")
    assert history["held_out"] > history["independent"] + 1 and os.path.exists("curves.svg")


def test_train_says_so_if_there_is_nothing_to_learn(run):
    np.save("rows.npy", np.random.default_rng(0).integers(2, size=(50, 60)))
    said = run("train rows.npy -o new --plot curves.svg --save-trajectory ladder --chains 8").err
    assert "no run did better" in said and "did not write curves.svg" in said
    assert len(fastrbm.load("ladder")) == 2


@pytest.mark.parametrize("hidden", ["3", "3,2"])
def test_an_unfinished_run_of_30_epochs_resumes_without_the_option(run, hidden, monkeypatch):
    command = f"train bits.npy --hidden {hidden} --steps 1 --checkpoint run -o new"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Schedule, "set", lambda *_: 1 / 0)
        run(f"{command} --epochs 30")
    assert "Resuming" in run(command).err
    assert len(fastrbm.load_metadata("new")["history"]["loss"]) == 30


def test_the_transformer_chooses_its_epochs_under_its_ceiling():
    transformer = fastrbm.sklearn.RBMTransformer(4, n_iter=None, learning_rate=0.03, random_state=0)
    history = transformer.fit(CLUSTERS).history_
    assert transformer.score(CLUSTERS) > history.independent + 0.5
    assert max(history.learning_rate) <= 0.03
    assert transformer.partial_fit(CLUSTERS).transform(CLUSTERS).shape == (100, 4)


def test_the_pickle_of_a_fitted_transformer_holds_no_training_row():
    rows = np.random.default_rng(0).normal(size=(100, 5))
    stored = pickle.dumps(fastrbm.sklearn.RBMTransformer(4, n_iter=1).fit(rows))
    assert not any(x.tobytes() in stored for row in rows for x in (row, row.astype(np.float32)))
