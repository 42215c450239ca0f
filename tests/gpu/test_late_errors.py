"""On a GPU a call cannot wait for its values. Here the CPU is made to act likewise."""

import math

import flow_calls
import op_calls
import pytest
import torch
from op_calls import example
from oracle import assert_identical
from torch.utils._python_dispatch import TorchDispatchMode

import fastrbm
from fastrbm import ops
from fastrbm._backends import choice, faults
from fastrbm._backends.flows import Autoregression, Gated, Masked
from fastrbm._backends.problem import Exchange, Ladder, Problem
from fastrbm._backends.reference import ReferenceBackend
from fastrbm._backends.slabs import Slabs
from fastrbm.ops._checks import Arguments

NAMES = ["reference", *(pytest.param(x, marks=pytest.mark.kernels) for x in ("triton", "cuda"))]


@pytest.fixture(params=NAMES)
def late(request, monkeypatch, device):
    if device.type != "cpu":
        pytest.skip("gpu_check.kernels does this on a real device")
    monkeypatch.setattr(faults, "is_asynchronous", lambda device: True)
    monkeypatch.setattr(faults, "_records", {})
    kernels = request.param != "reference"
    backend = (
        request.getfixturevalue("gpu_backend")(request.param) if kernels else ReferenceBackend()
    )
    with choice.force(backend):
        yield backend


def spoil_variance(state, model):
    model.layers[1].variance[2] = -1
    return {}, r"layers\[1\].variance or precision must be positive"


def spoil_state(state, model):
    state[0][:, 1] = 255
    return {}, r"state\[0\] must be finite, and lie in \[0, 1\]"


def spoil_weight(state, model):
    model.weights[0][1, 2] = math.nan
    return {}, "a weight or a layer's parameter is not finite"


def spoil_betas(state, model):
    return {"betas": [0, 1.5, 1]}, "betas must lie in"


def spoil_order(state, model):
    return {"betas": [0.5, 0.25, 1]}, "betas must be sorted"


def spoil_top(state, model):
    return {"betas": [0, 0.25, 0.5]}, "betas must be sorted .* end at 1"


CASES = [(op, spoil_variance) for op in op_calls.LAYERED]
CASES += [
    (op_calls.gibbs, spoil_state),
    (op_calls.gibbs, spoil_weight),
    (op_calls.anneal, spoil_betas),
    *((op_calls.tempered_gibbs, x) for x in (spoil_betas, spoil_order, spoil_top)),
]


@pytest.mark.parametrize(("op", "spoil"), CASES)
def test_a_bad_call_gives_nan_and_the_next_call_names_the_cause_once(late, op, spoil, monkeypatch):
    good, bad = example("BG", 4), example("BG", 4)
    expected = op(*good)
    options, cause = spoil(*bad)
    with monkeypatch.context() as patch:
        patch.setattr(faults, "_take", lambda device: None)  # The call has not finished.
        assert [x for x in op(*bad, **options) if x.is_floating_point()][-1].isnan().any()
    with pytest.raises(ValueError, match=f"An earlier fastrbm call.*{cause}"):
        op(*good)
    assert_identical(op(*good), expected)


@pytest.mark.parametrize(
    ("op", "name", "value", "cause"),
    [
        (flow_calls.spike_slab_gibbs, "visible", math.inf, "visible must be finite"),
        (flow_calls.spike_slab_gibbs, "precision", 0, "units.precision must be positive"),
        (flow_calls.spike_slab_gibbs, "modulation", -1e-3, "units.modulation must be finite and"),
        (flow_calls.spike_slab_gibbs, "beta", 1.5, "beta must lie in"),
        (flow_calls.spike_slab_anneal, "betas", -0.5, "betas must lie in"),
        (flow_calls.spike_slab_anneal, "spike_bias", math.nan, "parameter is not finite"),
    ],
)
def test_a_bad_spike_and_slab_call_gives_nan_and_is_named_later(
    late, op, name, value, cause, monkeypatch
):
    bad = flow_calls.Values(spoiled={name: value})
    with monkeypatch.context() as patch:
        patch.setattr(faults, "_take", lambda device: None)
        assert op(bad, steps=1)[0].isnan().any()
    with pytest.raises(ValueError, match=f"An earlier fastrbm call.*{cause}"):
        op(flow_calls.Values(), steps=1)


def test_a_swap_with_a_nan_ratio_is_not_made_and_the_next_call_says_so(late, monkeypatch):
    state, log_ratio = torch.arange(4), torch.tensor([math.nan, 0, math.inf])
    with monkeypatch.context() as patch:
        patch.setattr(faults, "_take", lambda device: None)
        assert ops.replica_exchange(state, log_ratio, parity=0)[0].tolist() == [0, 1, 3, 2]
    with pytest.raises(ValueError, match=r"An earlier fastrbm call.*log_ratio must not hold NaN"):
        ops.replica_exchange(state, log_ratio, parity=1)
    assert ops.replica_exchange(state, log_ratio, parity=1)[0].tolist() == [0, 2, 1, 3]


def test_a_call_that_has_finished_names_the_place(late):
    given = example("BG", 4)
    spoil_variance(*given)
    with pytest.raises(ValueError, match=r"^layers\[1\].variance must .* at \[2\]"):
        op_calls.gibbs(*given)


class NoReads(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        if function is torch.ops.aten.index.Tensor:  # It is tagged for the sake of masks.
            waits = waits if any(x.dtype == torch.bool for x in arguments[1]) else set()
        assert not waits & set(function.tags), f"{function} reads back"
        return function(*arguments, **(options or {}))


def assert_reads_nothing(run, monkeypatch):
    expected = run()
    with NoReads(), monkeypatch.context() as patch:
        for method in ("tolist", "numpy", "cpu"):
            patch.setattr(torch.Tensor, method, None)
        actual = run()
        with pytest.raises(AssertionError, match="reads back"):
            bool(torch.ones(()))
    assert_identical(actual, expected)


def test_a_steady_call_reads_nothing_back(late, monkeypatch):
    state, model = example("GB", 4)
    layers = Arguments(model.weights).layers(model.layers)
    both = Problem([4], state, model.weights, layers, [torch.rand(5) < 0.5, None])
    lower = Problem([4], [state[0], None], model.weights, layers, [None] * 2)
    annealed = Problem([4], state, model.weights, layers, [None] * 2, layers)
    key, betas = torch.tensor([1, 0]), torch.linspace(0, 1, 3)
    ladder = Ladder(torch.linspace(0, 1, 4), key[0], torch.zeros(4, dtype=torch.int64))

    def run():
        energy, means = late.free_energy(lower, True)
        gradients = late.gradients(lower, energy, means, [True] * 7)
        return (
            late.gibbs(both, key, 2),
            late.anneal(annealed, key, betas),
            late.tempered_gibbs(annealed, key, ladder, 2),
            late.replica_exchange(Exchange(state, -betas.double(), key[0], key)),
            late.mean_field(both, 2),
            late.energy(both),
            gradients,
        )

    assert_reads_nothing(run, monkeypatch)


def test_flows_and_slabs_read_nothing_back(late, monkeypatch):
    x, weight, degrees = torch.rand(4, 2), torch.rand(2, 2) / 2, torch.tensor([1, 0])
    model, key = Slabs([4], x, weight, x[0], x, x[1], weight), torch.tensor([1, 0])
    layer, step = Masked(x, weight, x[0], degrees, degrees, False, 2), Gated(x, x, x, True)
    network = Autoregression(x, [weight, x], [x[0], x[:, 0]], [degrees], 1)

    def run():
        return (
            late.spike_slab_gibbs(model._replace(clamp=x > 0.5, beta=x[:, :1]), key, 1),
            late.spike_slab_anneal(model, key, x[0]),
            late.masked_linear_gradients(layer, late.masked_linear(layer), x, [True] * 3),
            late.gated_affine_gradients(step, *late.gated_affine(step)),
            late.made_inverse(network),
        )

    assert_reads_nothing(run, monkeypatch)


def test_ais_does_not_return_before_a_late_error(monkeypatch):
    monkeypatch.setattr(faults, "_records", {})
    faults.slots(torch.device("cpu"))[1] = 1
    with pytest.raises(ValueError, match=r"layers\[0\].variance"):
        fastrbm.ais(fastrbm.RBM(3, 2), n_steps=2, reverse=False)
