import math

import numpy as np
import pytest
import scipy.signal
import torch
from test_tempering import two_modes

import fastrbm


@pytest.mark.parametrize(("n_draws", "n_chains"), [(200_000, 1), (2000, 100)])
def test_an_autoregression_has_its_known_time(n_draws, n_chains):
    memories = [-0.5, 0, 0.5, 0.9]
    noise = torch.randn(n_draws, n_chains).numpy()
    draws = np.stack([scipy.signal.lfilter([1], [1, -x], noise, axis=0) for x in memories], -1)
    expected = np.array([(1 + x) / (1 - x) for x in memories])
    assert fastrbm.autocorrelation_time(1e6 + draws).tolist() == pytest.approx(expected, rel=0.1)
    sizes = fastrbm.effective_sample_size(draws)
    assert sizes.tolist() == pytest.approx(200_000 / expected, rel=0.1)


def test_stuck_chains_count_for_less_than_one_sample_each_and_tempered_ones_for_many():
    model, starts = two_modes("RBM", share=0.5), torch.tensor([[0.0], [1.0]]).expand(2, 8)

    def size(sampler):
        state, draws = sampler.init(model, 10, data=starts), []
        for _ in range(200):
            state, _ = sampler.step(model, state)
            draws.append(sampler.visible(state).mean(1))
        return fastrbm.effective_sample_size(draws)

    assert size(fastrbm.Gibbs()) < 10 and size(fastrbm.ParallelTempering(6)) > 200


def test_shapes_and_constants():
    draws = torch.rand(50, 3, 2, 4) < 0.5
    draws[..., 0] = True
    times = fastrbm.autocorrelation_time(draws)
    assert times.shape == (2, 4) and times[:, 0].isnan().all() and times[:, 1:].isfinite().all()
    assert fastrbm.effective_sample_size(list(range(100))).item() < 5
    assert fastrbm.autocorrelation_time(torch.zeros(5, 2, 0)).shape == (0,)


@pytest.mark.parametrize(
    ("draws", "message"),
    [([1, 2, 3], "at least 4 draws"), ([1, 2, math.nan, 3], r"finite, but it has nan at \[2, 0\]")],
)
def test_bad_draws_are_named(draws, message):
    with pytest.raises(ValueError, match=message):
        fastrbm.effective_sample_size(draws)
