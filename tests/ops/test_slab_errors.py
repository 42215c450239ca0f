"""Bad arguments of the spike-and-slab ops get an error that names them."""

import math
import re

import pytest
import torch
from slab_oracle import Model, random_model

from fastrbm import ops


def gibbs(start, model, **options):
    return ops.spike_slab_gibbs(start, *model, **options)


def anneal(start, model, **options):
    return ops.spike_slab_anneal(start, *model, **{"betas": [0.5, 1]} | options)


def free_energy(start, model, **options):
    return ops.spike_slab_free_energy(start, *model, **options)


each_sampler = pytest.mark.parametrize("op", [gibbs, anneal])
NAMES = ["weight", "units.precision", "units.spike_bias", "units.slab_mean", "units.modulation"]
BAD_VALUES = {
    "weight": [math.nan, math.inf],
    "units.precision": [0.0, -1.0, 1e-42, math.nan, math.inf],
    "units.spike_bias": [math.nan],
    "units.slab_mean": [math.nan, -math.inf],
    "units.modulation": [-1e-3, math.nan, math.inf],
}


def raises(kind, text):
    return pytest.raises(kind, match=re.escape(text))


def raises_at(name, place):
    return pytest.raises(ValueError, match=rf"^{name} must .* at {re.escape(str(place))}")


@each_sampler
@pytest.mark.parametrize("name", NAMES)
def test_a_bad_value_in_the_model_is_named_with_its_place(backend, op, name):
    for value in BAD_VALUES[name]:
        model = random_model(5, 3)
        tensor = model.tensors()[NAMES.index(name)]
        tensor.view(-1)[-1] = value
        with raises_at(name, [size - 1 for size in tensor.shape]):
            op(torch.randn(4, 5), model)
    op(torch.randn(4, 5), random_model(5, 3))


@each_sampler
def test_a_bad_precision_is_found_without_chains(backend, op):
    with raises(ValueError, "units.precision must be positive"):
        op(torch.zeros(0, 5), random_model(5, 3).having(precision=0.0))


@pytest.mark.parametrize(
    ("op", "options"), [(gibbs, {}), (gibbs, {"clamp": torch.tensor(True)}), (anneal, {})]
)
def test_a_start_that_is_not_finite_is_named_with_its_place(backend, op, options):
    for value in (math.nan, -math.inf):
        start = torch.randn(300, 5)
        start[299, 2] = value
        with raises_at("visible", [299, 2]):
            op(start, random_model(5, 3), **options)


@pytest.mark.parametrize(("op", "name"), [(gibbs, "beta"), (anneal, "betas")])
def test_a_temperature_out_of_range_is_named_with_its_place(backend, op, name):
    for index, value in enumerate([-0.01, math.nan, 1.01]):
        betas = torch.full((3,), 0.5)
        betas[index] = value
        with raises_at(name, [index]):
            op(torch.randn(3, 5), random_model(5, 3), **{name: betas})


@pytest.mark.parametrize(
    ("op", "options"),
    [(gibbs, {"steps": 5}), (anneal, {"betas": [1.0] * 6})],
    ids=["gibbs", "anneal"],
)
def test_chains_that_explode_say_why(backend, op, options):
    model = Model(torch.full((2, 2), 1e5), ops.SpikeSlab(1.0, 0.0))
    with raises(ValueError, "has no distribution"):
        op(torch.ones(3, 2), model, **options)


def test_annealing_names_a_spike_that_always_fires(backend):
    model = random_model(5, 3)
    model.units.spike_bias[1] = math.inf
    with raises(ValueError, "units.spike_bias holds inf"):
        anneal(torch.randn(4, 5), model)


SPOILERS = {
    "list": (torch.Tensor.tolist, TypeError),
    "sparse": (torch.Tensor.to_sparse, TypeError),
    "integer": (torch.Tensor.long, TypeError),
    "float64": (torch.Tensor.double, TypeError),
    "device": (lambda x: x.to("meta"), ValueError),
    "units": (lambda x: x[..., :2], ValueError),
}


@pytest.mark.parametrize("op", [gibbs, anneal, free_energy])
@pytest.mark.parametrize("fault", SPOILERS)
def test_a_tensor_that_does_not_fit_is_named(op, fault):
    spoil, kind = SPOILERS[fault]
    for index, name in enumerate(["visible", *NAMES]):
        tensors = [torch.randn(4, 5), *random_model(5, 3).tensors()]
        tensors[index] = spoil(tensors[index])
        with raises(kind, name):
            op(tensors[0], Model.of(*tensors[1:]))


@pytest.mark.parametrize(
    ("name", "value", "text"),
    [
        ("precision", torch.ones(4, 5), "units.precision must be the same in every row"),
        ("slab_mean", torch.ones(4, 3), "units.slab_mean must be the same in every row"),
        ("spike_bias", torch.ones(7, 3), "units.spike_bias has batch shape (7,)"),
        ("modulation", torch.ones(3), "units.modulation must have the shape of weight"),
    ],
)
def test_only_the_spike_bias_may_vary_by_row(name, value, text):
    with raises(ValueError, text):
        gibbs(torch.randn(4, 5), random_model(5, 3).having(**{name: value}))


def test_units_of_another_kind_are_refused():
    with raises(TypeError, "units must be an ops.SpikeSlab, not Bernoulli"):
        gibbs(torch.randn(4, 5), (torch.randn(5, 3), ops.Bernoulli(0.0)))


@pytest.mark.parametrize(
    ("op", "options", "kind", "text"),
    [
        (gibbs, {"steps": 0}, ValueError, "steps must be at least 1"),
        (gibbs, {"steps": -1}, ValueError, "steps must be at least 1"),
        (gibbs, {"steps": 2**63}, ValueError, "steps must be below"),
        (gibbs, {"steps": 1.0}, TypeError, "steps must be an integer"),
        (gibbs, {"beta": torch.ones(3)}, ValueError, "beta has batch shape (3,)"),
        (gibbs, {"beta": [0.5]}, TypeError, "beta must be a tensor"),
        (gibbs, {"beta": torch.tensor(1j)}, TypeError, "beta must be real"),
        (free_energy, {"beta": torch.ones(4, device="meta")}, ValueError, "beta is on device"),
        (gibbs, {"clamp": torch.ones(5)}, TypeError, "clamp must have dtype torch.bool"),
        (gibbs, {"clamp": torch.ones(3).bool()}, ValueError, "clamp must broadcast"),
        (gibbs, {"key": torch.ones(3).long()}, ValueError, "key must have shape (2,)"),
        (gibbs, {"generator": 5}, TypeError, "generator must be a torch.Generator"),
        (anneal, {"key": torch.ones(2).long(), "generator": torch.Generator()}, ValueError, "both"),
        (anneal, {"betas": [1.0]}, ValueError, "betas must list at least 2"),
        (anneal, {"betas": "01"}, TypeError, "betas must be a tensor or a list"),
        (anneal, {"log_weights": torch.zeros(4)}, TypeError, "log_weights must have dtype"),
        (anneal, {"log_weights": torch.zeros(3).double()}, ValueError, "log_weights has batch"),
    ],
)
def test_a_bad_option_is_named(op, options, kind, text):
    with raises(kind, text):
        op(torch.randn(4, 5), random_model(5, 3), **options)
