"""The benchmarks' rivals do the jobs that they are timed on, and the page takes a run's figures."""

import copy
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import annealing
import fitting
import page
import pytest
import torch
import training
from oracle import FALSE_ALARM
from rbms import exact, likelihood, tiny, two_clusters
from torch.nn.utils import parameters_to_vector

import fastrbm
from fastrbm.benchmark import timing
from fastrbm.benchmark.timing import Timing
from fastrbm.benchmark.workloads import Stack, TemperingWorkload, Workload, fire
from fastrbm.training import population

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("gaussian", [False, True])
def test_the_tempering_rivals_do_the_same_job(gaussian):
    model, chains = Stack.random((4, 3, 3, 2), gaussian=gaussian), 20_000
    # Each rung starts apart from its neighbours, so that the first swaps show in the means.
    start = model.random_state(4, chains)
    start[0][::2], start[0][1::2] = 0, 1
    early, late = (TemperingWorkload(model, start, steps) for steps in (1, 30))

    def largest_z(one, other):
        error = ((one.var(1) + other.var(1)) / chains).sqrt()
        return ((one.mean(1) - other.mean(1)).abs() / error).max()

    # Each of the 48 means would fail by chance twice in a billion seeds.
    assert largest_z(early.run_fastrbm(), early.run_plain_torch()) < 6
    assert largest_z(late.run_fastrbm(), late.run_plain_torch()) < 6
    assert largest_z(late.run_fastrbm(), late.run_gibbs()) < 6
    assert largest_z(early.run_fastrbm(), early.run_gibbs()) > 6


@pytest.mark.parametrize("stalls", [{0}, {1}, {0, 1}], ids=str)
def test_a_stall_in_the_warm_up_does_not_shorten_every_turn(monkeypatch, stalls):
    lasted = []

    def run():
        lasted.append(1.0 if len(lasted) in stalls else 0.003)
        return torch.zeros(())

    clock = SimpleNamespace(perf_counter=lambda: sum(lasted), sleep=lambda _: None)
    monkeypatch.setattr(timing, "time", clock)
    turns = timing.take_turns({"rival": run}, 5)
    assert [turn["rival"] for turn in turns] == pytest.approx([0.003] * 5)
    assert len(lasted) == 2 + (1 if len(stalls) == 2 else 7) + 4 * 7


def test_both_estimates_of_log_z_are_right():
    workload, model = Workload.random(12, 8, 400, 100), fastrbm.RBM(12, 8)
    model.load_state_dict({name: getattr(workload, name) for name in model.state_dict()})
    for estimate in annealing.whole_estimates(workload, workload.run_fastrbm()):
        assert abs(estimate() - fastrbm.exact_log_z(model)) < 0.05


def perturbed(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    return model


def gradient(step, warm_up):
    """Return a step's change of the parameters at a rate of 1, once its chains have settled."""
    start = copy.deepcopy(step.model.state_dict())
    for _ in range(warm_up + 1):
        step.model.load_state_dict(start)
        before = parameters_to_vector(step.model.parameters())
        step()
    return (parameters_to_vector(step.model.parameters()) - before).detach()


@pytest.mark.parametrize(
    ("kind", "sizes", "sampler", "rival", "more"),
    [
        ("RBM", (6, 4), fastrbm.Gibbs(2), training.PlainRBMStep, [2]),
        ("GaussianRBM", (4, 3), fastrbm.Gibbs(), training.PlainGaussianStep, []),
        ("DBM", [[6, 4, 3]], fastrbm.Gibbs(), training.PlainBinaryDeepStep, []),
        ("GaussianDBM", [[4, 3, 3, 2]], fastrbm.ParallelTempering(3), training.PlainDeepStep, [3]),
    ],
)
def test_the_written_out_steps_follow_the_gradient_of_the_loss(kind, sizes, sampler, rival, more):
    model = perturbed(getattr(fastrbm, kind)(*sizes))
    given = model, [(torch.rand(20_000, model.n_visible) < 0.2).float()], 1.0
    plain = rival(*given, *more)
    found, expected = (gradient(x, 6) for x in (plain, training.FusedStep(*given, sampler)))
    # Each entry is a difference of two means of 20,000 terms, whose spread is at most about 2.
    assert (found - expected).abs().max() < 0.1 and expected.abs().max() > 0.25


@pytest.mark.parametrize("deep", [False, True])
def test_the_plain_step_by_autograd_is_the_written_out_one(deep):
    model = perturbed(fastrbm.GaussianDBM([6, 3, 3, 2]) if deep else fastrbm.RBM(6, 4))
    given, moves = (model, [torch.rand(20, 6).round()], 1.0), []
    for step in (
        (training.PlainAutogradDeepStep(*given, 3), training.PlainDeepStep(*given, 3))
        if deep
        else (training.PlainAutogradStep(*given), training.PlainRBMStep(*given, 1, draw=fire))
    ):
        torch.manual_seed(0)
        moves.append(gradient(step, 2))
    torch.testing.assert_close(*moves)


def test_the_plain_jumps_keep_the_models_law(monkeypatch):
    monkeypatch.setattr(fitting, "POOL", 200_000)
    model = tiny("RBM", 3, 1).requires_grad_(False)
    law, jump = exact(model), fitting.Jumps(1)
    for start in (law.sample(10_000)[0].float(), torch.zeros(10_000, 3)):
        visible = jump(start, torch.ones(5, 3), *model.parameters())
        assert law.p_value([visible, torch.bernoulli(model(visible))]) > FALSE_ALARM


@pytest.mark.parametrize("spread", [0.1, 5])
def test_the_plain_chains_are_weighed_and_resampled_as_fits_are(spread, monkeypatch):
    # No chain restarts, and both resample at the same points.
    monkeypatch.setattr(torch, "rand", lambda *shape, **_: torch.ones(*shape) / 2)
    chains, log_weights, changes = torch.randn(50, 3), *spread * torch.randn(2, 50)
    (wanted,), weights = population.follow((chains,), log_weights, changes, None, None)
    torch.testing.assert_close(
        fitting.follow(chains, log_weights, changes, None), (wanted, weights)
    )
    assert torch.equal(wanted, chains) == (spread < 1)


def test_the_plain_loop_learns_what_fit_does():
    data, models = two_clusters(6000), [fastrbm.RBM(12, 4) for _ in range(2)]
    fastrbm.fit(models[0], data, epochs=1, batch_size=20, learning_rate=0.05, progress=False)
    learned = fitting.plain_fit((12, 4), data, 20, 128, 0.05, reweight=True, jump=True)
    models[1].load_state_dict(dict(zip(models[1].state_dict(), learned, strict=True)))
    # The source scores -3.1. Without reweighting and jumps, most runs end below -3.6.
    assert all(likelihood(model, data) > -3.5 for model in models)


def test_scikit_learns_step_trains_a_copy_of_the_model():
    model = perturbed(fastrbm.RBM(6, 4))
    moved = (
        training.scikit_learn_step(model, [torch.rand(50, 6).round()], 0.01)() - model.hidden_bias
    )
    assert 0 < moved.abs().max() <= 0.01


def test_the_plain_flow_has_the_gradient_of_the_loss():
    model = perturbed(fastrbm.PIAF(fastrbm.GaussianRBM(4, 3), hidden=(8, 8), activation="relu"))
    batch = torch.rand(20_000, 4)
    plain = training.PlainFlowStep(model, [batch], 1.0)
    losses = plain.loss(batch), fastrbm.ContrastiveLoss(model, fastrbm.Gibbs(), False)(batch)
    found, expected = (
        torch.autograd.grad(loss, [*own.flow.parameters()])
        for loss, own in zip(losses, (plain.model, model), strict=True)
    )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def test_a_run_rewrites_every_figure_of_the_pages_or_none(tmp_path, monkeypatch):
    monkeypatch.setattr(page.floors, "blas_share", lambda: 0.5)
    (tmp_path / "docs").mkdir()
    for name in page.PAGES:
        shutil.copy(ROOT / name, tmp_path / name)

    def read():
        return "".join((tmp_path / name).read_text() for name in page.PAGES)

    before, marks = read(), {"_other": math.nan, "_bare": 2, "_floor": 9}
    row = {"Work": "a job", "_own": Timing("fastrbm", 1, 5, (4, 6)), **marks}
    tables = {match[2]: [row] for match in page.BLOCK.finditer(before)}
    assert "no grid" in page.write(tmp_path, {k: x for k, x in tables.items() if k != "grid"})
    assert read() == before

    page.write(tmp_path, tables)
    blocks = {match[0].split("\n", 1)[1] for match in page.BLOCK.finditer(read())}
    assert blocks == {f"{x}\n<!-- end -->" for x in (page.hardware(), "| Work |\n|---|\n| a job |")}
    assert page.BLOCK.sub("", read()) == page.BLOCK.sub("", before)
    assert (tmp_path / page.PLOT).stat().st_size > 0
