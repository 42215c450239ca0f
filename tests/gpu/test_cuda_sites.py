"""The CUDA kernel for sweeps with a categorical layer: its division of the work, and its limits."""

import math

import oracle
import pytest
import torch
from oracle import assert_identical, key, random_model, random_state, widened
from torch.testing import assert_close

import fastrbm
from fastrbm import ops
from fastrbm._backends import choice, cuda, dispatch, faults, verification
from fastrbm._backends.problem import Problem
from fastrbm.units.bernoulli import Bernoulli
from fastrbm.units.categorical import Categorical

pytestmark = pytest.mark.kernels
each_op = pytest.mark.parametrize("op", cuda.SWEEPS)
CLOSE = {"rtol": 1e-5, "atol": 1e-4, "check_dtype": False}


@pytest.fixture
def kernels(gpu_backend, monkeypatch):
    monkeypatch.setattr(verification, "disagreement", lambda *arguments: None)
    monkeypatch.setattr(dispatch, "_passed", set())
    with choice.force(gpu_backend("cuda")):
        yield


def example(kinds, sizes, rows):
    model = random_model(kinds, sizes, scaled=True, rows=(rows,))
    clamp = [torch.rand(rows, n) < 0.3 for n in sizes]
    return random_state(model, rows), model, oracle.random_layers(kinds, sizes), clamp


def run(op, state, model, base, clamp, steps=3, rungs=3):
    if op == "mean_field":
        return list(ops.mean_field(state, *model, clamp=clamp, steps=steps))
    options = {"clamp": clamp, "key": key()}
    if op == "gibbs":
        return list(ops.gibbs(state, *model, steps=steps, **options))
    if op == "anneal":
        betas = torch.linspace(0, 1, steps + 1)
        state, log_weights = ops.anneal(state, *model, base=base, betas=betas, **options)
        return [*state, log_weights]
    state, betas = [x.expand(rungs, -1, -1) for x in state], torch.linspace(0, 1, rungs)
    result = ops.tempered_gibbs(state, *model, base=base, betas=betas, steps=steps, **options)
    return [*result.state, result.accepted, result.headings, result.round_trips]


def assert_right(op, state, model, base, clamp, **options):
    with fastrbm.backend("reference"):
        exact = widened(state), model.double(), oracle.Model([], base).double().layers
        expected = run(op, *exact, clamp, **options)
    assert_close(run(op, state, model, base, clamp, **options), expected, **CLOSE)


@each_op
@pytest.mark.parametrize(
    ("kinds", "sizes", "rows"),
    [("GCGC", (3, 2, 5, 1), 59), ("CS", (180, 3), 5), ("CBSGCCGB", (2,) * 8, 2)],
    ids=["several groups a block", "more units than threads", "eight layers"],
)
def test_each_way_to_divide_the_work(kernels, monkeypatch, op, kinds, sizes, rows):
    monkeypatch.setenv("EMULATED_GPU", f"9,2,{227 * 1024}")
    assert_right(op, *example(kinds, sizes, rows))


@pytest.mark.parametrize("rungs", [2, 17, 515])
def test_a_block_owns_a_ladder_of_any_length(kernels, rungs):
    assert_right("tempered_gibbs", *example("CG", (3, 2), 3), rungs=rungs, steps=6)


@each_op
def test_a_long_call_is_the_same_in_several_launches(kernels, monkeypatch, op):
    given, launches, checked = example("CGC", (5, 3, 2), 5), [], cuda._checked
    monkeypatch.setattr(cuda, "_checked", lambda *x: (launches.append(x[-2:]), checked(*x)))
    whole = run(op, *given, steps=5)
    monkeypatch.setattr(cuda, "MOST_STEPS_A_LAUNCH", 2)
    assert_identical(run(op, *given, steps=5), whole)
    assert launches == [(0, 5), (0, 2), (2, 2), (4, 1)]


def test_mean_field_holds_sites_that_start_as_probabilities(kernels):
    state, model, base, clamp = example("CCB", (7, 5, 2), 6)
    state[:2] = [torch.randn(*x.shape, 3).softmax(-1) for x in state[:2]]
    clamp[0][:, :2] = True
    assert_right("mean_field", state, model, base, clamp)


def test_annealing_at_a_fixed_beta_adds_exactly_nothing(kernels):
    state, model, base, clamp = example("CCG", (7, 5, 2), 6)
    log_weights = ops.anneal(state, *model, base=base, betas=[0.3] * 3, clamp=clamp)[1]
    assert_identical(log_weights, torch.zeros(6, dtype=torch.float64))


@each_op
@pytest.mark.parametrize(("layer", "index"), [(0, 3), (0, -(2**40)), (1, 2**32)])
def test_a_bad_index_spoils_its_row_and_is_named_by_the_next_call(
    kernels, device, monkeypatch, op, layer, index
):
    if device.type != "cpu":
        pytest.skip("needs the emulation")
    monkeypatch.setattr(faults, "is_asynchronous", lambda device: True)
    monkeypatch.setattr(faults, "_records", {})
    state, model, base, _ = example("CC", (5, 4), 3)
    clamp, bad = [None, torch.arange(4) == 1], [x.clone() for x in state]
    bad[layer][2, 1] = index
    with monkeypatch.context() as patch:
        patch.setattr(faults, "_take", lambda device: None)  # The call has not finished.
        visible = run(op, bad, model, base, clamp)[0]
    row = visible[2] if op == "mean_field" else visible[..., 2, :]
    assert_close(row, torch.full_like(row, math.nan if op == "mean_field" else -1), equal_nan=True)
    with pytest.raises(ValueError, match=rf"An earlier fastrbm call.*state\[{layer}\]"):
        run(op, state, model, base, clamp)


@each_op
def test_an_index_that_no_sweep_reads_may_be_anything(kernels, op):
    state, model, base, clamp = example("BC", (5, 4), 3)
    junk = [state[0], state[1].where(clamp[1], 99)]
    assert_identical(run(op, junk, model, base, clamp), run(op, state, model, base, clamp))


def test_nine_layers_are_refused(kernels):
    with pytest.raises(RuntimeError, match="too large"):
        run("gibbs", *example("C" + "B" * 8, (2,) * 9, 2))


def test_the_sweeps_have_rivals_and_leave_large_calls_to_them(gpu_backend, device):
    gpu_backend("cuda")
    family, weight = cuda.Family(), torch.zeros((), device=device).expand(3000, 1000)
    layers = [Categorical(weight[:, 0].unflatten(-1, (-1, 3))), Bernoulli(weight[0])]
    small, large = (Problem([n], [None] * 2, [weight], layers, [None] * 2) for n in (16, 4096))
    assert family.variants("gibbs", small, False) == [cuda.SITE_SWEEPS]
    assert family.variants("gibbs", large, False) == []
    assert family.variants("gibbs", large, True) == [cuda.SITE_SWEEPS]
    assert family.variants("energy", large, False) == [cuda.SITE_ENERGIES]
    assert family.is_unrivalled("energy", small) and not family.is_unrivalled("gibbs", small)
