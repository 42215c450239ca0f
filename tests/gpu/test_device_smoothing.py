import math

import pytest
import torch
from simulated_device import CUDA, simulated
from wrappers import rows_for, scrambled

from fastrbm.models.smoothing import particles
from fastrbm.modes import enumeration


@pytest.mark.parametrize(
    ("kind", "row_cost"),
    [
        ("binary", 2**20),
        ("binary", 0),
        ("gaussian", 0),
        pytest.param("flow-slab", 2**20, marks=pytest.mark.slow),
    ],
)
def test_gaps_are_smoothed_on_a_device(kind, row_cost, monkeypatch):
    monkeypatch.setattr(enumeration, "ROW_COST", row_cost)
    monkeypatch.setattr(particles, "_EFFORT", 0)
    # With these, every mean is final at once, and real cells go on by their gradients.
    monkeypatch.setattr(particles, "_AMPLE", 2)
    monkeypatch.setattr(particles, "_THIN", 2)
    monkeypatch.setattr(particles, "_FEWEST", math.inf)
    model, x = scrambled(f"rnn-{kind}"), rows_for(kind, 1, 2, 3)
    x[0, 0, 0] = math.nan
    with simulated():
        filled = model.to(CUDA).impute(x.to(CUDA), steps=2)
        assert filled.is_cuda and filled.isfinite().all()
        assert torch.equal(filled[0, 1].cpu(), x[0, 1])
