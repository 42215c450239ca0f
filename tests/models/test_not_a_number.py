"""A model with NaN is neither saved nor used."""

import math

import pytest
import torch
from every_model import KINDS, build, data_for

import fastrbm


@pytest.mark.parametrize("kind", KINDS)
def test_nan_in_any_parameter_is_refused(kind, tmp_path):
    x = data_for(kind, 2)
    for name in dict(build(kind).named_parameters()):
        model = build(kind).requires_grad_(False)
        model.get_parameter(name).fill_(math.nan)
        frames = {"n_frames": 1} if "rnn" in kind else {}
        calls = [
            lambda model=model: fastrbm.save(model, tmp_path / "model"),
            lambda model=model, frames=frames: model.sample(2, **frames),
            lambda model=model: model.impute(x, torch.arange(3) < 1),
            lambda model=model: model.ais(x) if "rnn" in kind else fastrbm.ais(model),
        ]
        if "decoder" not in name:
            calls += [
                lambda model=model: model.free_energy(x),
                lambda model=model: model.reconstruct(x),
            ]
        for call in calls:
            with pytest.raises(ValueError, match=r"(?i)nan|not all finite"):
                call()
    assert not [*tmp_path.iterdir()]


def test_nan_in_a_row_is_not_blamed_on_the_model():
    assert fastrbm.GaussianRBM(2, 2)(torch.tensor([math.nan, 0])).isnan().all()


def test_a_flow_with_an_infinite_parameter_has_no_likelihood():
    model = build("flow-gaussian").requires_grad_(False)
    model.base.visible_bias[0] = math.inf
    model.base_scale[0] = math.inf
    with pytest.raises(ValueError, match="not all finite"):
        model.log_prob(torch.ones(2, 3), log_z=0.0)
