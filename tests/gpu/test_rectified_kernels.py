"""Rectified units in the GPU kernels, draw by draw against the float64 reference."""

import math

import op_calls
import oracle
import pytest
import torch
from oracle import assert_identical, random_model, random_state, widened
from torch.testing import assert_close

import fastrbm
from fastrbm import ops
from fastrbm._backends import choice, cuda, dispatch, faults, verification
from fastrbm._backends.problem import Problem
from fastrbm._backends.triton import tiles
from fastrbm.units.unit import Tilted

pytestmark = pytest.mark.kernels
each_family = pytest.mark.parametrize("name", ["triton", "cuda"])

# The oracle's letters.
KINDS = "DR"
each_kind = pytest.mark.parametrize("kind", KINDS)


def gradients(state, model):
    tensors = [x.detach().requires_grad_() for x in model.tensors()]
    given = state, model.holding(tensors)
    (energy,), (free_energy,) = op_calls.energy(*given), op_calls.free_energy(*given)
    outer = torch.linspace(-1, 1, len(energy), dtype=energy.dtype)
    return torch.autograd.grad(energy - 2 * free_energy, tensors, outer)


OPS = {op.__name__: op for op in (*op_calls.LAYERED, gradients)}


@pytest.fixture
def kernels(gpu_backend, on_tile):
    """Give a function from a family, and perhaps a variant, to a block that forces it unchecked."""
    return lambda *given: choice.force(gpu_backend(*given))


def example(op, kinds, sizes, rows, *, full=True):
    """A full call has scales, clamps, and parameters that differ by row."""
    by_row = (rows,) if full else ()
    model, options = random_model(kinds, sizes, scaled=full, rows=by_row), {}
    state = random_state(model, *[3][: op == "tempered_gibbs"], rows)
    if op in ("anneal", "tempered_gibbs"):
        options["base"] = oracle.random_layers(kinds, sizes, rows=by_row)
    if full and op in cuda.SWEEPS:
        options["clamp"] = [torch.rand(rows, n) < 0.3 for n in sizes]
    return state, model, options


def assert_right(block, op, state, model, options):
    wide = {"base": oracle.Model([], options["base"]).double().layers} if "base" in options else {}
    with fastrbm.backend("reference"):
        expected = OPS[op](widened(state), model.double(), **options | wide)
    with block:
        actual = OPS[op](state, model, **options)
    assert_close(actual, expected, rtol=1e-5, atol=1e-4, check_dtype=False)


@each_family
@each_kind
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("stack", ["BX", "XXG", "CXX"])
def test_each_op_with_the_units_on_any_layer(kernels, name, kind, op, stack):
    sizes = (9, 70, 4)[: len(stack)]
    given = example(op, stack.replace("X", kind), sizes, 5, full=stack != "BX")
    assert_right(kernels(name), op, *given)


@pytest.mark.parametrize(
    ("op", "tile"), [(op, x) for op in OPS for x in tiles.SHIPPED[op]], ids=str
)
def test_each_triton_tile(on_tile, op, tile):
    assert_right(on_tile(tile), op, *example(op, "BD", (5, 20), 3, full=False))


@pytest.mark.parametrize("op", cuda.SWEEPS)
@pytest.mark.parametrize(("team", "groups"), [(1, 8), (4, 3)])
def test_teams_and_groups_in_cuda(kernels, device, monkeypatch, op, team, groups):
    if device.type == "cuda" and team > 1 and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("clusters need compute capability 9.0")
    monkeypatch.setenv("EMULATED_GPU", f"9,132,{227 * 1024}")
    block = kernels("cuda", cuda.Kernels(team, groups))
    assert_right(block, op, *example(op, "DBD", (70, 40, 5), 19))


@each_family
@each_kind
def test_inputs_of_up_to_a_thousand_lose_no_accuracy(kernels, name, kind):
    """Each row has its own input, and the precisions go from 0.01 to 100."""
    inputs = torch.logspace(-2, 3, 30)
    state = [torch.cat([-inputs, inputs])[:, None], None]
    (hidden,) = oracle.random_layers(kind, [13])
    for i, side in enumerate(oracle.sides(hidden)):
        side[2].copy_(torch.logspace(-2, 2, 13).roll(4 * i))
    model = oracle.Model([torch.ones(1, 13)], [ops.Gaussian(torch.zeros(1), torch.ones(1)), hidden])
    held = {"clamp": [torch.ones(1, dtype=torch.bool), None], "steps": 1}

    def results(state, model):
        own = [x.expand(60, -1).clone().requires_grad_() for x in model.tensors()[3:]]
        (energy,) = op_calls.free_energy(state, model.holding([*model.tensors()[:3], *own]))
        states = (op(state, model, **held)[1] for op in (op_calls.gibbs, op_calls.mean_field))
        return *states, energy, *torch.autograd.grad(energy.sum(), own)

    with fastrbm.backend("reference"):
        expected = results([state[0].double(), None], model.double())
    with kernels(name):
        actual = results(state, model)
    assert_close(actual, expected, rtol=1e-4, atol=1e-5, check_dtype=False)


@each_family
def test_a_relu_unit_below_zero_has_infinite_energy(kernels, name):
    model, state = random_model("RR", (3, 2)), [torch.ones(3, 3), torch.ones(3, 2)]
    state[0][0, 1] = state[1][1, 0] = -1
    with kernels(name):
        assert ops.energy(state, *model).isposinf().tolist() == [True, True, False]


@each_family
@pytest.mark.parametrize("kinds", ["DD", "CD"])
def test_annealing_at_a_fixed_beta_adds_exactly_nothing(kernels, name, kinds):
    state, model, options = example("anneal", kinds, (7, 5), 6)
    with kernels(name):
        log_weights = op_calls.anneal(state, model, betas=[0.3] * 3, **options)[-1]
    assert_identical(log_weights, torch.zeros(6, dtype=torch.float64))


@each_family
@pytest.mark.parametrize("op", [*cuda.SWEEPS, "energy", "free_energy"])
@pytest.mark.parametrize(("side", "value"), [("plus", 0), ("minus", math.inf)])
def test_a_bad_precision_gives_nan_and_is_reported_by_the_next_call(
    kernels, device, monkeypatch, name, op, side, value
):
    if device.type != "cpu":
        pytest.skip("gpu_check.kernels does this on a real device")
    monkeypatch.setattr(faults, "is_asynchronous", lambda device: True)
    monkeypatch.setattr(faults, "_records", {})
    good, bad = (example(op, "BD", (5, 3), 4, full=False) for _ in range(2))
    getattr(bad[1].layers[1], f"precision_{side}")[2] = value
    with kernels(name):
        with monkeypatch.context() as patch:
            patch.setattr(faults, "_take", lambda device: None)  # The call has not finished.
            results = OPS[op](*bad[:2], **bad[2])
        assert [x for x in results if x.is_floating_point()][-1].isnan().any()
        with pytest.raises(ValueError, match=r"An earlier.*layers\[1\].*must be positive"):
            OPS[op](*good[:2], **good[2])


@each_family
@each_kind
@pytest.mark.parametrize("op", ["anneal", "free_energy"])
def test_the_check_on_first_use_passes_the_kernels_but_not_a_wrong_precision(
    gpu_backend, device, name, kind, op
):
    gpu_backend(name)
    one = torch.ones(1, device=device)
    layers = [x.map(lambda x: x.to(device)) for x in oracle.random_layers("B" + kind, (1, 1))]
    base, arguments = (layers, ()) if op == "anneal" else ([], (True,))
    problem = Problem([1], [one, None], [one[None]], layers, [None] * 2, base)
    run = getattr(choice.FAMILIES[name].variants(op, problem, True)[0], op)

    def wrong(small, *rest):
        oracle.sides(small.layers[1])[-1][2].mul_(1.01)
        return run(small, *rest)

    assert verification.disagreement(run, op, problem, arguments) is None
    assert "differ" in verification.disagreement(wrong, op, problem, arguments)


@each_family
def test_a_family_declines_a_kind_that_it_lacks(gpu_backend, device, monkeypatch, name):
    gpu_backend(name)
    monkeypatch.setattr(Tilted, "kind", 99)
    one = torch.ones(1, device=device)
    bits = ops.Bernoulli(one)
    for hidden, taken in ((bits, True), (Tilted(bits, one), False)):
        problem = Problem([1], [one, one], [one[None]], [bits, hidden], [None] * 2)
        for op in (*cuda.SWEEPS, "energy"):
            assert bool(choice.FAMILIES[name].variants(op, problem, True)) == taken


def test_cuda_declines_more_parameters_than_a_launch_holds(kernels):
    assert_right(kernels("cuda"), "anneal", *example("anneal", "DDDD", (2,) * 4, 3))
    with pytest.raises(dispatch.RefusedError, match="too large"):
        assert_right(kernels("cuda"), "anneal", *example("anneal", "DDDDB", (2,) * 5, 3))
