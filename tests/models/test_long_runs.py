"""Validation, callbacks and autocast in `fit`, and work that cannot finish."""

import copy

import pytest
import torch
from every_model import build, data_for
from oracle import assert_identical
from wrappers import banana, fresh, likelihood

import fastrbm
from fastrbm import _memory
from fastrbm.training import validation


def fit(model, data, **options):
    torch.manual_seed(1)
    options = {"epochs": 2, "batch_size": 8, "persistent": False, "progress": False, **options}
    return fastrbm.fit(model, data, **options)


def exact_mean(model, data):
    if isinstance(model, fastrbm.Recurrent):
        total = model.log_prob(data, log_z=model.exact_log_z(data)).sum()
        return total.item() / sum(map(len, data))
    score = model.elbo if hasattr(model, "sizes") else model.log_prob
    return score(data, log_z=fastrbm.exact_log_z(model)).mean().item()


@pytest.mark.parametrize("kind", ["binary", "flow-slab", "deep-gaussian", "rnn-gaussian"])
@pytest.mark.parametrize("estimated", [False, True])
def test_validation_is_the_likelihood_and_leaves_training_as_it_is(kind, estimated, monkeypatch):
    if estimated:
        for name in ("_EXACT_UNITS", "_EXACT_FRAME_UNITS"):
            monkeypatch.setattr(validation, name, 0)
    model, data, held_out = build(kind), data_for(kind, 8), data_for(kind, 9)
    fit(plain := copy.deepcopy(model), data, epochs=3)
    history = fit(model, data, epochs=3, validation=held_out, validate_every=2)
    assert history.validation_epochs == [2, 3]
    assert history.validation[1] == pytest.approx(
        exact_mean(model, held_out), abs=0.02 if estimated else 1e-5
    )
    assert_identical(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize(("patience", "last", "kept"), [(2, 5, 3), (9, 7, 6), (None, 7, 7)])
def test_patience_stops_the_run_and_keeps_the_best_epoch(patience, last, kept):
    model, scores, weights = build("binary"), iter([1, 0, 3, 3, 2, 9, 4]), []
    history = fit(
        model,
        data_for("binary", 8),
        epochs=7,
        validation=lambda model: next(scores),
        patience=patience,
        callbacks=[lambda model, history: weights.append(model.weight.clone())],
    )
    assert len(history.loss) == len(weights) == last and history.best_epoch == min(kept, 6)
    assert_identical(model.weight, weights[kept - 1])


def test_only_true_stops_a_run_and_a_callbacks_error_is_its_own():
    def broken(model, history):
        raise ValueError("mine")

    callbacks = [lambda *_: "a figure", lambda _, history: torch.tensor(len(history.loss)) == 3]
    assert len(fit(build("binary"), data_for("binary", 8), epochs=9, callbacks=callbacks).loss) == 3
    with pytest.raises(ValueError, match=r"^mine$"):
        fit(build("binary"), data_for("binary", 8), callbacks=[broken])


@pytest.mark.parametrize("kind", ["flow-gaussian", "rnn-flow-slab"])
def test_autocast_lowers_the_networks_alone_and_learns_as_well(kind):
    model, dtypes = fresh(kind, 2, steps=1), set()
    data = banana(128, 2) if "rnn" in kind else banana(256)
    options = {"epochs": 8, "batch_size": len(data) // 4}
    fit(plain := copy.deepcopy(model), data, **options)
    for module in model.modules():
        if isinstance(module, fastrbm.MADE):
            module.register_forward_hook(lambda _, x, y: dtypes.add((y.dtype, y.requires_grad)))
    fit(model, data, autocast=torch.bfloat16, **options)
    assert {dtype for dtype, learning in dtypes if learning} == {torch.bfloat16}
    assert likelihood(model, data) == pytest.approx(likelihood(plain, data), abs=0.05)


@pytest.mark.parametrize("kind", ["binary", "slab", "deep-gaussian"])
def test_autocast_changes_nothing_in_a_machine_without_networks(kind):
    model, data = build(kind), data_for(kind, 8)
    fit(plain := copy.deepcopy(model), data, persistent=True)
    fit(model, data, persistent=True, autocast=torch.bfloat16)
    assert_identical(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patience": 2}, "need validation"),
        ({"validation": torch.ones(2, 4)}, "validation must have a column"),
        ({"validation": 2 * torch.ones(2, 3)}, "validation runs from 2 to 2"),
        ({"validation": lambda model: None}, "must give a number"),
        ({"callbacks": print}, "list of functions"),
        ({"autocast": torch.float16}, "torch.bfloat16 or None"),
        ({"distributed": True}, "needs torchrun"),
        ({"checkpoint": "absent/run"}, "does not exist"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((OSError, RuntimeError, TypeError, ValueError), match=message):
        fit(build("binary"), data_for("binary", 8), **options)


@pytest.mark.parametrize("kind", ["binary", "flow-slab", "scaled-deep-gaussian"])
def test_more_chains_than_memory_are_refused_at_once(kind):
    model, many = build(kind), 10**13
    before = copy.deepcopy(model.state_dict())
    for call in (
        lambda: model.sample(many, steps=1),
        lambda: model.sample(10**6, steps=1, sampler=fastrbm.ParallelTempering(10**7)),
        lambda: fastrbm.ais(model, n_chains=many),
        lambda: fit(model, data_for(kind, 8), n_chains=many),
    ):
        with pytest.raises(MemoryError, match=r"10,000,000,000,000 chains.*cpu has.*At most"):
            call()
    assert_identical(model.state_dict(), before)


def test_other_work_that_cannot_finish_is_refused_at_once():
    model, x = build("rnn-gaussian"), torch.ones(1, 2, 3)
    for call in (
        lambda: model.sample(10**13, n_frames=1, steps=1),
        lambda: model.generate(x, n_frames=10**13, steps=1),
        lambda: model.ais(x, n_chains=10**13),
        lambda: fastrbm.ais(model.base, n_steps=10**13),
    ):
        with pytest.raises(MemoryError, match="cpu has"):
            call()
    with pytest.raises(ValueError, match=r"2\^60 states.*only up to 40.*fastrbm.ais"):
        fastrbm.exact_log_z(fastrbm.RBM(60, 60), max_units=60)


def test_a_model_that_fits_in_memory_but_cannot_be_trained_there_is_refused(monkeypatch):
    monkeypatch.setattr(_memory, "capacity", lambda device: 2**30)
    with pytest.raises(MemoryError, match=r"Training would take about 1\.\d GiB.*smaller model"):
        fastrbm.fit(fastrbm.GaussianRBM(5, 100_000), torch.randn(16, 5), epochs=1)
