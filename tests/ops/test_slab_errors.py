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
