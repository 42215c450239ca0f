"""`fit` without epochs."""

import contextlib
import copy
import math

import numpy as np
import pytest
import scipy.sparse
import torch
from every_model import KINDS, build, data_for
from oracle import assert_identical
from torch.utils.data import DataLoader, TensorDataset

import fastrbm
from fastrbm._domains import BINARY
from fastrbm._ranks import ALONE
from fastrbm.training import holdout, trials
from fastrbm.training.history import Trial
from fastrbm.training.rates import Schedule
from fastrbm.training.sources import as_source
from fastrbm.training.validation import Effort, Likelihood

SITES = ["spin", "categorical"]


@pytest.fixture
def brief(monkeypatch):
    """Searches of a few dozen steps."""
    for name, value in {"_WORK_PER_ROOT": 0, "_LEAST_WORK": 80, "_LEAST_STEPS": 6}.items():
        monkeypatch.setattr(trials, name, value)


def fit(model, data, seed=0, **options):
    generator = torch.Generator().manual_seed(seed)
    return fastrbm.fit(model, data, generator=generator, **{"progress": False, **options})


def clusters(n, width=12):
    signs = torch.arange(width) % 2 == torch.randint(2, (n, 1))
    return (signs ^ (torch.rand(n, width) < 0.1)).float()


def model_of(kind, width):
    if kind == "spin":
        return fastrbm.SpinRBM(width, 6)
    return fastrbm.CategoricalRBM(width, 6, n_categories=3) if kind in SITES else build(kind, width)


def rows_of(kind, shape, n):
    """Independent columns, so that nothing can be learned, or else two clusters."""
    width = 80 if shape == "wide" else 8
    values = torch.randn(n, width) + torch.linspace(-1, 1, width)
    if shape == "clusters":
        values += 4 * torch.randint(2, (n, 1)) - 2
    if shape == "constant":
        values[:, ::2] = 3
    if kind == "categorical":
        return values.round().clamp(-1, 1) + 1
    if kind == "spin":
        return values.sign()
    values = (values > 0).float() if "binary" in kind else 5 * values + 20
    return 100 + values * (2 + torch.arange(width)) if "scaled" in kind else values


def independent(kind, train, rows):
    """Laplace's rule, or Gaussians whose spread is at least a hundredth of the typical one."""
    if kind in SITES or "binary" in kind:
        counts = (rows[:, None] == train).sum(1)
        return ((counts + 1) / (len(train) + 2 + (kind == "categorical"))).log().sum(1)
    std = train.std(0, correction=0)
    least = 0.01 * std[std > 0].median()
    if "scaled" in kind:
        scale = 2 + torch.arange(train.shape[1])
        least = 0.01 * scale * (std / scale)[std > 0].median()
    return torch.distributions.Normal(train.mean(0), std.maximum(least)).log_prob(rows).sum(1)


@torch.no_grad()
def exact(model, rows):
    if isinstance(model, fastrbm.Recurrent):
        rows = rows.unflatten(0, (-1, 5))
        return model.log_prob(rows, log_z=model.exact_log_z(rows)).flatten()
    is_deep = hasattr(getattr(model, "base", model), "weights")
    return (model.elbo if is_deep else model.log_prob)(rows, log_z=fastrbm.exact_log_z(model))


def gain_on_fresh_rows(kind, shape):
    """Return it with the error of the independent units' score on as many rows as fit was given."""
    train, fresh = rows_of(kind, shape, 2050).split([50, 2000])
    model = model_of(kind, train.shape[1])
    history = fit(model, train.unflatten(0, (-1, 5)) if "rnn" in kind else train)
    assert history.held_out >= history.independent - 0.01
    baseline = independent(kind, train, fresh)
    return (exact(model, fresh) - baseline).mean(), baseline.std() / math.sqrt(len(train))


@pytest.mark.parametrize(
    "kind", ["binary", "categorical", "slab", "scaled-deep-gaussian", "rnn-flow-gaussian"]
)
def test_brief_runs_on_noise_give_way_to_independent_units(kind, brief):
    gain, error = gain_on_fresh_rows(kind, "constant")
    assert gain > -error


@pytest.mark.long
@pytest.mark.parametrize("shape", ["noise", "wide", "constant", "clusters"])
@pytest.mark.parametrize("kind", [*KINDS, *SITES])
def test_fifty_rows_end_no_worse_than_independent_units(kind, shape):
    gain, error = gain_on_fresh_rows(kind, shape)
    assert gain > (error if shape == "clusters" else -error)


def test_a_wide_model_does_not_learn_few_rows_by_heart():
    train, fresh = rows_of("binary", "wide", 2050).split([50, 2000])
    told, free = fastrbm.RBM(80, 12), fastrbm.RBM(80, 12)
    fit(told, train, epochs=40), fit(free, train)
    baseline = independent("binary", train, fresh).mean()
    assert exact(told, fresh).mean() < baseline - 3
    assert exact(free, fresh).mean() > baseline - 0.3


def test_the_report_compares_with_independent_units(brief, capsys, random_start):
    train, held, model = clusters(200), clusters(100), fastrbm.RBM(12, 4)
    history = fit(model, train, validation=held, progress=True)
    assert history.independent == pytest.approx(
        independent("binary", train, held).mean().item(), abs=0.01
    )
    assert history.held_out == pytest.approx(exact(model, held).mean().item(), abs=1e-4)
    assert history.held_out == max(x.score for x in history.trials) > history.independent + 1
    assert history.learning_rate[-1] < 0.1 * max(history.learning_rate)
    said = f"held out: {history.held_out:.3f}, and independent units {history.independent:.3f}"
    assert said in capsys.readouterr().err


def test_frames_are_not_marked_down_for_the_noise_of_their_estimates():
    model = fastrbm.Recurrent(fastrbm.RBM(12, 12), hidden_size=4)
    model.base.weight.detach().normal_(std=2.5)
    frames = model.sample(60, n_frames=5, steps=300)
    likelihood = Likelihood(model, as_source("validation", frames, model), 0.0, ALONE)
    truth = exact(model, frames.flatten(0, 1)).mean().item()
    # The less flattering estimate alone is what an epoch's validation takes.
    assert abs(likelihood.scores(Effort()).mean - truth) < (truth - likelihood(model)) / 2


def test_a_given_weight_decay_is_kept(brief):
    history = fit(fastrbm.RBM(12, 4), clusters(100), weight_decay=0.01)
    assert {history.weight_decay, *(x.weight_decay for x in history.trials)} == {0.01}


def test_a_function_can_judge(brief):
    model, held = fastrbm.RBM(12, 4), clusters(100)
    history = fit(model, clusters(100), validation=lambda x: exact(x, held).mean())
    assert (
        history.held_out == pytest.approx(exact(model, held).mean().item()) != history.independent
    )


def test_every_form_of_data_gives_one_model(brief, tmp_path):
    rows, start = clusters(100), fastrbm.RBM(12, 4)
    np.save(tmp_path / "rows.npy", rows.numpy())
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    forms = [
        rows.bool(),
        mapped,
        scipy.sparse.csr_array(mapped),
        rows.to_sparse(),
        TensorDataset(rows),
    ]
    fit(expected := copy.deepcopy(start), rows)
    for form in forms:
        fit(model := copy.deepcopy(start), form)
        torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_a_loader_is_searched_in_memory_and_then_trained_on(brief):
    rows, model = clusters(100), fastrbm.RBM(12, 4)
    history = fit(model, DataLoader(TensorDataset(rows), 25, shuffle=True))
    fresh = clusters(1000)
    assert history.loss and not history.validation
    assert exact(model, fresh).mean() > independent("binary", rows, fresh).mean() + 1


def test_weights_count_in_training_and_in_the_score(brief):
    rows = torch.cat([clusters(100), torch.rand(100, 12).round()])
    weights = torch.cat([torch.ones(100), torch.full((100,), 1e-4)])
    assert fit(fastrbm.RBM(12, 4), rows, sample_weight=weights).held_out > -7


def parts_of(rows, model=None):
    source = as_source("data", rows, model or fastrbm.RBM(rows.shape[1], 2))
    return [next(x.pieces()) for x in holdout.split(source, BINARY, ALONE)]


def test_copies_of_a_row_stay_together():
    train, held = parts_of(torch.rand(200, 40).round().repeat(3, 1))
    assert (len(train), len(held)) == (540, 60)
    assert not (train[:, None] == held).all(2).any()


@pytest.mark.parametrize("others", [0, 500])
def test_a_common_row_is_in_both_parts_in_its_share(others):
    rows = torch.cat([torch.eye(40)[:2].repeat(500, 1), torch.rand(others, 40).round()])
    for part in parts_of(rows):
        assert (part == rows[0]).all(1).float().mean() == pytest.approx(500 / len(rows), abs=0.12)


def test_the_end_of_a_lone_sequence_is_held_out():
    frames = torch.rand(50, 3).round()
    (train,), (held,) = parts_of([frames], build("rnn-binary"))
    assert torch.equal(train, frames[:40]) and torch.equal(held, frames[40:])


@pytest.mark.parametrize("n", [1, 2])
def test_the_fewest_rows_give_a_model(n, brief):
    assert math.isfinite(fit(fastrbm.RBM(12, 4), clusters(n)).held_out)


def test_a_trained_start_is_not_made_worse_and_frozen_parameters_stay(brief):
    model, fresh = fastrbm.RBM(12, 4), clusters(2000)
    fit(model, clusters(2000), epochs=4)
    before = exact(model, fresh).mean()
    fit(model, clusters(50))
    assert exact(model, fresh).mean() > before - 0.3
    weight = model.weight.requires_grad_(False).clone()
    fit(model, torch.rand(50, 12).round())
    assert torch.equal(model.weight, weight)


def test_a_callback_stops_the_whole_search(brief):
    calls = []
    stop = [lambda *_: calls.append(None) or len(calls) == 3]
    fit(fastrbm.RBM(12, 4), clusters(100), callbacks=stop)
    assert len(calls) == 3


SLOW = [
    pytest.param(x, marks=pytest.mark.slow)
    for x in ("scaled-deep-gaussian", "rnn-flow-slab", "trajectory")
]


@pytest.mark.parametrize("kind", ["binary", *SLOW])
def test_a_search_that_is_broken_again_and_again_ends_as_an_unbroken_one(
    kind, brief, tmp_path, monkeypatch
):
    options = {}
    if kind == "trajectory":
        kind, options = "binary", {"sampler": fastrbm.TrajectoryTempering(), "n_chains": 16}
    data, start = clusters(60) if kind == "binary" else data_for(kind, 30, 12), build(kind, 12)

    def outcome(**more):
        history = fit(model := copy.deepcopy(start), data, **options, **more)
        ladder = history.trajectory and history.trajectory.state_dict()
        return model.state_dict(), history.loss, [*map(vars, history.trials)], ladder

    expected, original, steps = outcome(), Schedule.set, []
    assert bool(expected[3]) == bool(options)

    def failing(self, step):
        steps.append(step)
        return 1 / 0 if len(steps) % 17 == 0 else original(self, step)

    monkeypatch.setattr(Schedule, "set", failing)
    saving = {"checkpoint": tmp_path / "run", "checkpoint_seconds": 0}
    for _ in range(20):
        with contextlib.suppress(ZeroDivisionError):
            assert_identical(outcome(**saving), expected)
            break
    n_steps = len(steps)
    assert_identical(outcome(**saving), expected)
    assert len(steps) == n_steps > 17
    assert_identical(fastrbm.load(tmp_path / "run").state_dict(), expected[0])
    with pytest.raises(ValueError, match="there epochs is None"):
        outcome(**saving, epochs=3)
    with pytest.raises(ValueError, match="other data"):
        fit(copy.deepcopy(start), data[1:], **options, **saving)


def test_a_checkpoint_of_a_run_with_epochs_supplies_them(tmp_path):
    rows, path = clusters(40), tmp_path / "run"
    fit(fastrbm.RBM(12, 4), rows, epochs=3, checkpoint=path, callbacks=[lambda *_: True])
    assert len(fit(fastrbm.RBM(12, 4), rows, checkpoint=path).loss) == 3


def test_gains_within_the_noise_leave_the_work_to_the_longest_run():
    plan, tried = trials.Plan(50, 0, [1, 7, 28], [0, 1, 2, 3, 4, 5]), []
    while settings := plan.next(tried):
        tried.append(Trial(*settings, math.log(settings[0]) + 0.01 * settings[1], 0.02))
    assert [x.epochs for x in tried] == [1, 7, 7, 35]


def test_the_plan_climbs_to_the_best_decay_within_its_budget():
    plan, tried = trials.Plan(1000, 0, [2, 8, 32, 128, 512], [0, 1, 2, 3, 4, 5]), []
    while settings := plan.next(tried):
        epochs, decay = settings
        tried.append(Trial(epochs, decay, math.log(epochs) - abs(decay - 3), 0.01))
    assert tried[-1].weight_decay == 3 and tried[-1].epochs > 512
    assert sum(x.epochs for x in tried) <= 1000
