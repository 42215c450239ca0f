"""Trajectory tempering as a sampler and as an estimate of log Z, against enumeration."""

import copy
import math

import oracle
import pytest
import torch
from oracle import FALSE_ALARM, Enumeration, assert_identical
from rbms import tiny
from scipy import optimize
from torch.testing import assert_close

import fastrbm
from fastrbm import Trajectory, TrajectoryTempering
from fastrbm.partition import bennett
from fastrbm.sampling import rungs
from fastrbm.sampling.stages import blend

MACHINES = {
    "binary": lambda: fastrbm.RBM(4, 3),
    "gaussian": lambda: fastrbm.GaussianRBM(2, 3),
    "deep": lambda: fastrbm.DBM([3, 2, 2, 1]),
    "deep gaussian": lambda: fastrbm.GaussianDBM([1, 2, 2]),
    "spin": lambda: fastrbm.SpinRBM(4, 2),
    "categorical": lambda: fastrbm.CategoricalRBM(2, 2, n_categories=4),
    "300 categories": lambda: fastrbm.CategoricalRBM(1, 2, n_categories=300),
    "deep categorical": lambda: fastrbm.CategoricalDBM([2, 2, 1], n_categories=3),
}
each_kind = pytest.mark.parametrize("kind", MACHINES)


def ladder(kind, n=3):
    """The rungs are unrelated, so any wrong swap shows in their laws."""
    models = [MACHINES[kind]().requires_grad_(False) for _ in range(n)]
    for parameter in (x for model in models for x in model.parameters()):
        parameter.normal_(0, 0.4 if parameter.ndim == 2 else 0.3)
    return Trajectory(models)


def enumerated(model):
    return Enumeration(oracle.Model(model.tensors().weights, model.layers()))


@each_kind
def test_every_rung_reaches_its_exact_law(kind):
    trajectory = ladder(kind)
    sampler, top = TrajectoryTempering(trajectory), trajectory.models[-1]
    n = 60_000 if "300" in kind else 8000
    start = sampler.init(top, n, data=top.sample(1, steps=1))
    state, info = sampler.step(top, start, repeats=12 if "300" in kind else 30)
    laws = [*map(enumerated, trajectory.models)]
    for i, law in enumerate(laws):
        assert law.p_value([x[i] for x in state["chains"]]) > FALSE_ALARM
    assert laws[0].p_value(sampler.joint(state)) < FALSE_ALARM
    assert sampler.visible(state).equal(state["chains"][0][-1])
    assert info.swap_rates.min() > 0.1 and info.round_trips.sum() > 0


def two_modes(n_rungs=6):
    """The last rung has two modes, of chances 0.2 and 0.8, that Gibbs does not cross between."""
    models = [fastrbm.SpinRBM(12, 1).requires_grad_(False) for _ in range(n_rungs)]
    for model, strength in zip(models, torch.linspace(0, 1, n_rungs) ** 1.5 * 3, strict=True):
        model.weight.fill_(2 * strength)
        model.visible_bias.fill_(-strength)
        model.hidden_bias.fill_(math.log(4) * strength / 3)
    return Trajectory(models)


def test_chains_leave_a_mode_that_gibbs_cannot_and_weigh_both_rightly():
    trajectory, start = two_modes(), -torch.ones(1, 12)
    top = trajectory.models[-1]
    assert (top.sample(500, steps=200, data=start).sum(1) > 0).sum() == 0
    for data, steps in ((start, 200), (None, 5)):
        sampler = TrajectoryTempering(trajectory)
        up = top.sample(500, steps=steps, data=data, sampler=sampler).sum(1) > 0
        assert oracle.z_score(up, 0.8).abs() < oracle.Z_LIMIT


def test_few_chains_start_with_the_share_of_a_mode_that_is_rare_on_a_lower_rung():
    models = two_modes().models
    top = copy.deepcopy(models[-1])
    models[-1].hidden_bias.fill_(-math.log(200))
    sampler = TrajectoryTempering(Trajectory([*models, top]))
    for _ in range(4):
        up = top.sample(60, steps=0, sampler=sampler).sum(1) > 0
        assert oracle.z_score(up, 0.8).abs() < oracle.Z_LIMIT


@each_kind
def test_log_z_is_right_on_every_rung_and_its_error_is_honest(kind):
    trajectory = ladder(kind)
    found = trajectory.estimate_log_z(n_steps=20, n_chains=256)
    exact = [enumerated(model).log_z for model in trajectory.models]
    assert (
        found.rung_log_z == pytest.approx(exact, abs=0.15) and found.log_z == found.rung_log_z[-1]
    )
    # The error has 7 degrees of freedom.
    assert abs(found.log_z - exact[-1]) < 15 * found.stderr and found.stderr < 0.08


@pytest.mark.slow
def test_the_error_is_the_scatter_of_repeated_estimates():
    trajectory = ladder("binary")
    runs = [trajectory.estimate_log_z(n_steps=4, n_chains=128) for _ in range(40)]
    errors = torch.tensor([x.log_z for x in runs]) - fastrbm.exact_log_z(trajectory.models[-1])
    claimed = torch.tensor([x.stderr for x in runs])
    assert 0.5 < errors.norm() / claimed.norm() < 1.7


def test_a_spike_and_slab_ladder_gives_the_exact_log_z():
    models = [fastrbm.SpikeSlabRBM(3, 2).requires_grad_(False) for _ in range(3)]
    for parameter in (x for model in models for x in model.parameters()):
        parameter.add_(0.3 * torch.randn_like(parameter))
    found = Trajectory(models).estimate_log_z(n_steps=20, n_chains=256)
    assert found.log_z == pytest.approx(fastrbm.exact_log_z(models[-1]), abs=0.1)


@pytest.mark.parametrize(("n", "spread"), [(7, 1), (300, 30), (1, 0.1)])
def test_bennetts_ratio_solves_his_equation(n, spread):
    lower, upper = 1e4 + spread * torch.randn(50).double(), 1e4 + spread * torch.randn(n).double()

    def excess(root):
        shift = root + math.log(50 / n)
        return ((lower - shift).sigmoid().sum() - (shift - upper).sigmoid().sum()).item()

    root = optimize.brentq(excess, 1e4 - 200, 1e4 + 200)
    assert bennett.log_ratio(lower, upper) == pytest.approx(root, abs=1e-4)
    chances = (lower[:, None] - upper).exp().clamp(max=1)
    assert rungs.acceptance(lower, upper) == pytest.approx(chances.mean().item())


@each_kind
def test_a_blend_has_the_blended_energy(kind):
    first, second = (x.double() for x in ladder(kind, 2).models)
    definitions = [
        oracle.Model(x.tensors().weights, x.layers())
        for x in (first, second, blend(first, second, 0.3))
    ]
    state = oracle.widened(oracle.random_state(definitions[0], 20))
    low, high, between = (oracle.energy(state, x) for x in definitions)
    gap = between - low.lerp(high, 0.3)
    assert_close(gap, gap[0].expand(20))


def test_thinning_skips_detours_and_keeps_the_rungs_that_are_needed():
    models = two_modes().models
    noisy = Trajectory([models[i] for i in (0, 1, 0, 1, 2, 1, 2, 3, 4, 5, 4, 5)], log_z=range(12))
    short = noisy.thinned()
    assert short.log_z[0] == 0 and short.log_z[-1] == 11 and 2 < len(short) <= 5
    assert_identical(short.models[1].state_dict(), noisy.models[int(short.log_z[1])].state_dict())
    assert min(short.estimate_log_z(n_steps=20).swap_rates) > 0.15
    with pytest.raises(ValueError, match="between 0 and 1"):
        noisy.thinned(25)


def test_rungs_that_do_not_swap_are_reported():
    first, *_, last = two_modes().models
    last.visible_bias.fill_(20)
    first.visible_bias.fill_(-20)
    apart = Trajectory([first, last])
    with pytest.warns(fastrbm.TemperingWarning, match="no swaps between rungs 0 and 1"):
        last.sample(50, steps=30, sampler=TrajectoryTempering(apart))
    with pytest.warns(fastrbm.TemperingWarning, match="Do not trust log Z"):
        apart.estimate_log_z(n_steps=4)


def test_steps_repeat_from_a_generator_however_they_are_divided():
    trajectory = ladder("categorical", 4)
    sampler, top, ends = TrajectoryTempering(trajectory, steps=2), trajectory.models[-1], []
    for parts in ([5], [2, 0, 3]):
        generator = torch.Generator().manual_seed(1)
        state = sampler.init(top, 9, generator=generator)
        for repeats in parts:
            state, info = sampler.step(top, state, repeats=repeats, generator=generator)
        ends.append(state["chains"])
    assert_identical(*ends)
    assert info.sweeps == 6 and top.sample(0, steps=3, sampler=sampler).shape == (0, 2)


def test_a_wrapped_model_is_sampled_in_its_own_units():
    trajectory = ladder("binary")
    model = fastrbm.Scaled(trajectory.models[-1], scale=255)
    rows = model.sample(50, steps=2, sampler=TrajectoryTempering(trajectory), data=[[255] * 4])
    assert rows.unique().tolist() == [0, 255]


@pytest.mark.parametrize("kind", ["deep gaussian", "categorical"])
def test_a_trajectory_is_saved_whole(kind, tmp_path):
    trajectory = Trajectory(ladder(kind).models, log_z=[1, 2.5, 1 / 3])
    fastrbm.save(trajectory, tmp_path / "ladder")
    loaded = fastrbm.load(tmp_path / "ladder")
    assert_identical(loaded.state_dict(), trajectory.state_dict())
    assert loaded.log_z == (1, 2.5, 1 / 3) and repr(loaded) == repr(trajectory)


def test_bad_ladders_are_named():
    model, trajectory = tiny("RBM"), ladder("binary")
    with pytest.raises(ValueError, match="at least 2"):
        Trajectory([model])
    with pytest.raises(ValueError, match=r"models\[1\] is a RBM with torch.float64"):
        Trajectory([model, copy.deepcopy(model).double()])
    with pytest.raises(ValueError, match="each of the 2 models"):
        Trajectory([model, model], log_z=[0, math.nan])
    with pytest.raises(TypeError, match=r"history\.trajectory"):
        TrajectoryTempering([model, model])
    with pytest.raises(ValueError, match="needs a trajectory"):
        model.sample(2, steps=1, sampler=TrajectoryTempering())
    with pytest.raises(ValueError, match="each rung of the trajectory is"):
        tiny("RBM", 5).sample(2, steps=1, sampler=TrajectoryTempering(trajectory))
    with pytest.raises(TypeError, match="state must come from"):
        TrajectoryTempering(trajectory).step(model, fastrbm.Gibbs().init(model, 2))
