"""Training under trajectory tempering."""

import pytest
import torch
from oracle import assert_identical
from rbms import likelihood

import fastrbm
from fastrbm import TrajectoryTempering
from fastrbm.training import equilibrium
from fastrbm.training.rates import Schedule
from fastrbm.training.reservoir import Reservoir

MACHINES = {
    "binary": lambda: fastrbm.RBM(30, 8),
    "spin": lambda: fastrbm.SpinRBM(30, 6),
    "categorical": lambda: fastrbm.CategoricalRBM(12, 6, n_categories=5),
    "300 categories": lambda: fastrbm.CategoricalRBM(3, 4, n_categories=300),
    "gaussian": lambda: fastrbm.GaussianRBM(6, 5),
    "deep": lambda: fastrbm.DBM([30, 6, 3]),
}


def clusters(model, n):
    """Return rows near three far-apart centres of unequal weight."""
    which = torch.multinomial(torch.tensor([0.6, 0.3, 0.1]), n, replacement=True)
    if not model.domain.discrete:
        return 3 * torch.randn(3, model.n_visible)[which] + torch.randn(n, model.n_visible)
    q = model.domain.categories or 2
    rows = torch.randint(q, (3, model.n_visible))[which]
    rows = rows.where(torch.rand(rows.shape) > 0.1, torch.randint(q, rows.shape))
    return 2 * rows - 1 if model.domain.kind == "spin" else rows


def fit(model, data, **options):
    options = {"sampler": TrajectoryTempering(steps=3), "progress": False, **options}
    return fastrbm.fit(model, data, **options)


@pytest.mark.filterwarnings("error::fastrbm.TemperingWarning")
@pytest.mark.parametrize(
    "kind", [x if x == "categorical" else pytest.param(x, marks=pytest.mark.slow) for x in MACHINES]
)
def test_the_running_log_z_stays_near_the_exact_one(kind, random_start):
    model, exact, scores = MACHINES[kind](), [], []
    data, held_out = clusters(model, 700).split(500)

    def measure(model, _):
        exact.append(fastrbm.exact_log_z(model))
        scores.append(likelihood(model, held_out))

    options = {"epochs": 12, "batch_size": 64, "n_chains": 128}
    options |= {"pretrain_epochs": 0} if kind == "deep" else {}
    history = fit(model, data, validation=held_out, callbacks=[measure], **options)
    assert history.log_z == pytest.approx(exact, abs=0.2)
    assert history.validation == pytest.approx(scores, abs=0.2) and scores[-1] > scores[0] + 1
    trajectory = history.trajectory
    assert trajectory.log_z == pytest.approx(
        [*map(fastrbm.exact_log_z, trajectory.models)], abs=0.2
    )
    assert len(trajectory) > 3
    assert_identical(trajectory.models[-1].state_dict(), model.state_dict())
    assert min(trajectory.estimate_log_z(n_steps=4).swap_rates) > 0.1


@pytest.mark.slow
def test_log_z_holds_on_tight_clusters_with_few_chains_and_no_jumps():
    model, exact = fastrbm.RBM(60, 8), []
    options = {"epochs": 10, "n_chains": 16, "jump": False}
    options["callbacks"] = [lambda model, _: exact.append(fastrbm.exact_log_z(model))]
    assert fit(model, clusters(model, 600), **options).log_z == pytest.approx(exact, abs=0.2)


def test_log_z_is_not_carried_by_the_samples_that_the_model_learns_from():
    # With this many weights and so few chains, those would put it too low.
    model = fastrbm.CategoricalRBM(30, 6, n_categories=20)
    options = {"epochs": 8, "batch_size": 32, "n_chains": 32, "learning_rate": 0.3, "jump": False}
    history = fit(model, torch.randint(20, (256, 30)), sampler=TrajectoryTempering(), **options)
    assert history.log_z[-1] == pytest.approx(fastrbm.exact_log_z(model), abs=0.2)


def test_a_mode_that_the_samples_missed_is_reported():
    def plant(model, history):
        if len(history.loss) == 1:
            model.weight.data[:, 0], model.hidden_bias.data[0] = 10, -265

    model = fastrbm.RBM(30, 2)
    model.hidden_bias.requires_grad_(False)  # Or the run would end by taking that mode away.
    with pytest.warns(fastrbm.TemperingWarning, match="missed a mode"):
        fit(model, torch.rand(16, 30).round(), epochs=2, jump=False, callbacks=[plant])


def test_rungs_come_below_one_chance_and_steps_are_taken_back_below_another(monkeypatch):
    chances, seen, exchange = iter([0.9, 0.25, 0.05, 0.9, 0.05, 0.35, 0.9]), [], Reservoir.exchange
    before, set_rate = [], Schedule.set

    def scripted(reservoir, model, chains, generator):
        seen.append(reservoir)
        return exchange(reservoir, model, chains, generator)[0], next(chances)

    def noted(schedule, step):
        before.append((step, schedule.share(step), model.weight.detach().clone()))
        set_rate(schedule, step)

    monkeypatch.setattr(Reservoir, "exchange", scripted)
    monkeypatch.setattr(Schedule, "set", noted)
    model = fastrbm.RBM(6, 3)
    history = fit(model, clusters(model, 8), epochs=4, batch_size=8, n_chains=16)
    steps, shares, weights = zip(*before, strict=True)
    assert steps == (0, 1, 2, 2, 2, 3) and shares[2:5] == (shares[2], shares[2] / 2, shares[2] / 4)
    assert weights[2].equal(weights[3]) and weights[2].equal(weights[4])
    assert seen[0] is seen[1] and seen[1] is not seen[2] and seen[2] is seen[-1]
    assert seen[2].model.weight.equal(weights[2]) and len(seen[2].samples[0]) == 160
    assert history.trajectory.models[-2].weight.equal(weights[2])


@pytest.mark.slow
def test_an_absurd_rate_is_held_down_and_log_z_survives():
    model = fastrbm.RBM(30, 8)
    data = clusters(model, 256)
    history = fit(model, data, epochs=6, batch_size=32, learning_rate=30.0)
    assert max(history.learning_rate) < 1 and likelihood(model, data) > -14
    assert history.log_z[-1] == pytest.approx(fastrbm.exact_log_z(model), abs=0.2)


def test_patience_ends_with_the_best_model_and_its_ladder():
    model = fastrbm.RBM(30, 8)
    data = clusters(model, 64)
    history = fit(model, data, epochs=50, validation=1 - data, patience=3)
    assert len(history.log_z) == history.best_epoch + 3 < 50
    assert_identical(history.trajectory.models[-1].state_dict(), model.state_dict())
    assert history.trajectory.log_z[-1] == history.log_z[history.best_epoch - 1]


@pytest.mark.slow
@pytest.mark.parametrize("with_ladder", [False, True])
def test_a_trained_model_goes_on_with_or_without_its_ladder(with_ladder):
    model = fastrbm.RBM(30, 8)
    data = clusters(model, 256)
    earlier = fit(model, data, epochs=12, batch_size=32, n_chains=64).trajectory
    sampler = TrajectoryTempering(earlier if with_ladder else None, steps=3)
    history = fit(model, data, epochs=1, batch_size=64, n_chains=128, sampler=sampler)
    assert history.log_z[-1] == pytest.approx(fastrbm.exact_log_z(model), abs=0.2)
    assert len(history.trajectory) > 3 and not history.trajectory.models[0].weight.any()


@pytest.mark.parametrize("kind", ["categorical", "deep"])
def test_a_resumed_run_ends_with_the_same_model_and_ladder(
    kind, tmp_path, monkeypatch, random_start
):
    monkeypatch.setattr(equilibrium, "_REFRESH_STEPS", 3)

    def train(seed, **options):
        torch.manual_seed(0)
        data = clusters(model := MACHINES[kind](), 48)
        torch.manual_seed(seed)
        options |= {"epochs": 3, "batch_size": 16, "n_chains": 16, "learning_rate": 0.4}
        options |= {"gradient": "centred"} if kind == "deep" else {}
        return fit(model, data, validation=data, patience=9, **options)

    whole, path = train(6), tmp_path / "run"
    part = train(6, checkpoint=path, callbacks=[lambda _, history: len(history.loss) == 1])
    resumed = train(2, checkpoint=path)
    assert 2 < len(part.trajectory) < len(whole.trajectory)
    for history in (resumed, train(3, checkpoint=path)):
        assert_identical(history.trajectory.state_dict(), whole.trajectory.state_dict())
        assert (history.log_z, history.validation) == (whole.log_z, whole.validation)
        assert history.trajectory.log_z == whole.trajectory.log_z


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (fastrbm.SpikeSlabRBM(4, 2), {}, "not a SpikeSlabRBM"),
        (fastrbm.RBM(4, 2), {"persistent": False}, "persistent=False"),
        (fastrbm.RBM(4, 2), {"reweight": True}, "reweight=True"),
        (fastrbm.RBM(4, 2), {"adaptive_rate": True}, "adaptive_rate=True"),
    ],
)
def test_what_cannot_be_trained_so_is_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        fit(model, torch.eye(4), epochs=1, **options)
