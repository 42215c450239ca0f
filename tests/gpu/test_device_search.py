import on_device
import pytest
from simulated_device import simulated

from fastrbm.training import trials


@pytest.mark.parametrize("kind", ["binary", "rnn-gaussian"])
def test_a_search_runs_on_a_device(kind, monkeypatch):
    monkeypatch.setattr(trials, "_WORK_PER_ROOT", 0)
    monkeypatch.setattr(trials, "_LEAST_WORK", 10)
    with simulated():
        model, history = on_device.train(kind, epochs=None)
        assert all(x.is_cuda for x in model.parameters())
    assert history.trials and history.held_out >= history.independent - 0.01
