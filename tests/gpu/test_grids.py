"""The fields from bits and spins, against sums of integers and against float64."""

import pytest
import torch
from oracle import assert_identical

from fastrbm import ops
from fastrbm._backends import choice

pytestmark = [pytest.mark.kernels, pytest.mark.parametrize("name", ["triton", "cuda"])]


@pytest.fixture
def fields(gpu_backend, name):
    def find(x, weight, kind=ops.Bernoulli):
        """A Gaussian unit with next to no variance is its field."""
        layers = kind(0.0), ops.Gaussian(0.0, 2.0**-80, scale=2.0**80)
        with choice.force(gpu_backend(name)):
            return ops.gibbs([x, None], [weight], layers)[1]

    return find


def on_grid(x, weight):
    step = weight.abs().amax(0) * (1 / (127 * 2**16))
    level, sums = (weight.double() * (1 / step.double())).round().long(), []
    for _ in range(3):
        digit = (level + 128) % 256 - 128
        level = (level - digit) // 256
        sums.append((x.long() @ digit).double())
    assert not level.any()
    low = (sums[0] + 256 * sums[1]).float()
    return (low.double() + 65536 * sums[2]).float() * step


def error(found, x, weight):
    return (found - x.double() @ weight.double()).square().mean().sqrt()


@pytest.mark.parametrize("shape", [(3, 97, 5), (19, 130, 70), (70, 300, 17)], ids=str)
@pytest.mark.parametrize("kind", [ops.Bernoulli, ops.Spin])
def test_fields_are_the_sums_of_integers_bit_for_bit(fields, kind, shape):
    rows, *sizes = shape
    weight = torch.randn(sizes) * torch.logspace(0, 4, sizes[1])
    weight[::40] = 8 * weight.std(0)  # These outliers are within the grids' reach.
    x = torch.rand(rows, sizes[0]).round()
    x = 2 * x - 1 if kind is ops.Spin else x
    assert_identical(fields(x, weight, kind), on_grid(x, weight))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_sum_beyond_32_bits_is_exact(fields, sign):
    weight, x = sign * (1 - torch.rand(1100, 3) / 100), torch.ones(2, 1100)
    assert_identical(fields(x, weight), on_grid(x, weight))


def with_outliers_off(outlier, count):
    weight, x = torch.randn(400, 16), torch.rand(32, 400).round()
    weight[:count] *= outlier
    x[:, :count] = 0
    return x, weight


@pytest.mark.parametrize("outlier", [1, 10, 30, 100, 1e4, 1e9])
def test_a_few_outliers_leave_the_error_near_that_of_a_float32_sum(fields, outlier):
    x, weight = with_outliers_off(outlier, 4)
    in_order = sum((x[:, :, None] * weight).unbind(1))
    assert error(fields(x, weight), x, weight) < 4 * error(in_order, x, weight)


@pytest.mark.parametrize("outlier", [10, 30, 1e4, 1e9])
def test_many_outliers_leave_the_error_within_the_coarsest_grids(fields, outlier):
    """Each weight that is on errs by a step over √12, and a step has a bound from the median."""
    x, weight = with_outliers_off(outlier, 160)
    step = 2 * len(weight) ** 0.5 * weight.abs().median() / (127 * 2**16)
    assert error(fields(x, weight), x, weight) < step * (x.sum(1).mean() / 12).sqrt()


def test_a_start_of_probabilities_is_not_rounded(fields):
    weight, x = torch.randn(130, 20), torch.rand(40, 130).round()
    x[37, 129] = 0.3
    assert error(fields(x, weight), x, weight) < 4 * error(x @ weight, x, weight)
