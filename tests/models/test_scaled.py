import math

import pandas
import pytest
import torch
from oracle import assert_identical
from torch.testing import assert_close
from wrappers import CONTINUOUS, scrambled

import fastrbm


@pytest.mark.parametrize("kind", CONTINUOUS)
def test_the_density_integrates_to_1_in_the_users_units(kind):
    model = fastrbm.Scaled(scrambled(kind, 1, spread=0.2), location=1e9, scale=0.03)
    grid = 1e9 + torch.linspace(-0.6, 0.6, 2001, dtype=torch.float64)
    density = model.log_prob(grid[:, None], log_z=fastrbm.exact_log_z(model)).exp().detach()
    assert torch.trapezoid(density.double(), grid).item() == pytest.approx(1, abs=1e-3)
    mean = torch.trapezoid(density * (grid - 1e9), grid)
    samples = model.sample(4000, steps=50) - 1e9
    assert (samples.mean() - mean).abs() < 5 * samples.std() / math.sqrt(4000)


def test_binary_probabilities_sum_to_1_with_no_jacobian():
    model = fastrbm.Scaled(scrambled("binary", 2), scale=255)
    every = [[0, 0], [0, 255], [255, 0], [255, 255]]
    log_z = fastrbm.ais(model, n_steps=100, data=every).log_z
    assert model.log_prob(every, log_z=log_z).exp().sum().item() == pytest.approx(1, abs=0.02)


def test_only_the_observed_columns_add_to_a_bound_and_they_stay_exact():
    base, rows = fastrbm.GaussianDBM([2, 3, 2]), torch.tensor([[0.1, math.nan]]).double()
    model, observed = fastrbm.Scaled(base, location=[7, 50], scale=[3, 5]), [True, False]
    plain = base.elbo(model.encode(rows), log_z=0.0, observed=observed)
    assert_close(model.elbo(rows, log_z=0.0, observed=observed), plain - math.log(3))
    filled = model.impute(rows, observed)
    assert filled[0, 0] == rows[0, 0] and filled[0, 1].item() == pytest.approx(50, abs=0.5)


def test_fit_trains_the_base_on_scaled_rows_and_validates_in_the_users_units():
    rows, results = torch.randn(64, 2).double(), []
    for location, scale in ((0, 1), (1e9, 4)):
        torch.manual_seed(0)
        model = fastrbm.Scaled(fastrbm.GaussianRBM(2, 2), location=location, scale=scale)
        data = location + scale * (256 * rows).round() / 256
        history = fastrbm.fit(model, data, epochs=1, validation=data, progress=False)
        results.append((model.base.state_dict(), history.validation[0] + 2 * math.log(scale)))
    assert_identical(results[0][0], results[1][0])
    assert results[0][1] == pytest.approx(results[1][1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": [1, 0]}, "positive, but for column 1 it is 0"),
        ({"location": math.nan}, "location must be finite"),
        ({"scale": [1, 2, 3]}, "one number or 2"),
        ({"columns": ["a", "a"]}, "2 different names"),
        ({"columns": "ab"}, "must list a string"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fastrbm.Scaled(fastrbm.RBM(2, 2), **options)


def test_a_frame_with_its_columns_in_another_order_is_refused():
    model = fastrbm.Scaled(fastrbm.GaussianRBM(2, 2), columns=["a", "b"])
    frame = pandas.DataFrame({"b": [1.0, 2.0], "a": [3.0, 5.0]})
    assert_close(model(frame[["a", "b"]]), model([[3, 1], [5, 2]]))
    for call in (model, lambda x: model.impute(x, True), lambda x: fastrbm.fit(model, x, epochs=1)):
        with pytest.raises(ValueError, match=r"Pass frame\[list"):
            call(frame)
