"""The data's statistics, and a fresh model's start from them."""

import math
import warnings
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from fastrbm import _data
from fastrbm.models.layered import INITIAL_STD
from fastrbm.models.machine import BoltzmannMachine
from fastrbm.models.model import Model
from fastrbm.models.recurrent import Recurrent
from fastrbm.models.spike_slab import SpikeSlabRBM
from fastrbm.training import masks
from fastrbm.units.states import scaled

# Gaussian weights start with this standard deviation, in spreads of their column, and at most this
# spectral norm. From smaller ones every hidden unit learns the same split, and clusters merge.
_GAUSSIAN_STD, _GAUSSIAN_NORM = 0.15, 1.5

# The start of other visibles is found in this many halvings of a range that ends at ±sinh of this.
_BISECTIONS, _REACH = 50, 24.0

# Rounding of the data by this share of a column's spread is worth a warning.
_COARSEST_ROUNDING = 1e-3


@dataclass(frozen=True)
class Statistics:
    """Each column's mean, and the length that steps along it are measured in."""

    n_rows: int
    mean: Tensor
    spread: Tensor
    offset: Tensor  # In standard deviations from zero; 0 for a constant column.
    scatter: Tensor | None = None  # The spread within clusters, of a model that starts with them

    @classmethod
    def of(cls, rows: Tensor, like: Tensor) -> "Statistics":
        return cls.from_moments(_data.Moments.of(rows), len(rows), rows.dtype, like)

    @classmethod
    def from_moments(
        cls, moments: _data.Moments, n_rows: int, dtype: torch.dtype, like: Tensor
    ) -> "Statistics":
        mean, spread = moments.mean, moments.variance.sqrt()
        distinct = spread > 1e-12 * mean.abs()
        offset = torch.where(distinct, mean.abs() / spread, 0)
        # A column that varies by no more than rounding has no scale, so it borrows the others'.
        varies = spread > 10 * torch.finfo(torch.float32).eps * mean.abs()
        if dtype == like.dtype == torch.float64:
            varies = distinct
        typical = spread[varies].median() if varies.any() else spread.new_ones(())
        spread = torch.where(varies, spread, typical.maximum(0.01 * mean.abs()))
        return cls(n_rows, *(x.to(like.device) for x in (mean, spread, offset)))


def log_scale(machine: Model) -> tuple[Tensor | None, int]:
    """Return any parameter that is the log of a power of the visibles' σ, and that power."""
    if isinstance(machine, SpikeSlabRBM):
        return machine.log_precision, -2
    return cast(BoltzmannMachine, machine).tensors().log_variance, 2


def with_scatter(statistics: Statistics, machine: Model) -> Statistics:
    """Take any σ of the machine as the scatter, where that is less than the spread."""
    logs, power = log_scale(machine)
    if logs is None:
        return statistics
    return replace(statistics, scatter=statistics.spread.minimum((logs.detach() / power).exp()))


def check_precision(model: Model | Recurrent, statistics: Statistics) -> None:
    """Raise or warn if the model's dtype is too narrow for the data."""
    log_variance, _ = log_scale(model.machine)
    if log_variance is None:
        return
    dtype, limits = log_variance.dtype, torch.finfo(log_variance.dtype)
    wider = ", or use a float64 model" if dtype == torch.float32 else ""
    # The variance's gradient passes through σ⁻⁴, and σ may yet fall a hundredfold.
    spread, largest = statistics.spread, limits.max**0.25
    outside = (spread > largest) | (spread < 100 / largest)
    if log_variance.requires_grad and outside.any():
        column = int(outside.nonzero()[0])
        raise ValueError(
            f"Column {column} of data has a scale of {spread[column]:.2g}, but {dtype} can learn "
            f"one only from {100 / largest:.1g} to {largest:.1g}. Rescale the data{wider}."
        )
    offset, furthest = statistics.offset.max(0)
    if offset * limits.eps > _COARSEST_ROUNDING:
        warnings.warn(
            f"Column {int(furthest)} of data lies {offset:.2g} standard deviations from zero, "
            f"which is too far to train well in {dtype}. Subtract the data's mean{wider}.",
            RuntimeWarning,
            stacklevel=7,
        )


def _has_small_weights(model: BoltzmannMachine) -> bool:
    return all(weight.abs().max() < 10 * INITIAL_STD for weight in model.tensors().weights)


def is_fresh(model: Model) -> bool:
    """Whether the weights and biases are all free, and as they were when the model was built."""
    if isinstance(model, SpikeSlabRBM):
        zeros = model.visible_bias, model.hidden_bias, model.slab_mean
        return all(map(masks.is_free, model.parameters())) and not any(x.any() for x in zeros)
    assert isinstance(model, BoltzmannMachine)
    weights, biases, _ = model.tensors()
    free = all(map(masks.is_free, (*weights, *biases)))
    return free and _has_small_weights(model) and not any(bias.any() for bias in biases)


@torch.no_grad()
def initialise(model: Model, statistics: Statistics) -> None:
    """Make a fresh model nearly the best one with independent visibles.

    Parameters that are frozen, or no longer zero, stay.
    """
    if isinstance(model, BoltzmannMachine):
        return _initialise_layers(model, statistics)
    assert isinstance(model, SpikeSlabRBM)
    starts = statistics.mean, -2 * statistics.spread.log()
    for parameter, start in zip((model.visible_bias, model.log_precision), starts, strict=True):
        if parameter.requires_grad and not parameter.any():
            parameter.copy_(start)


def _initialise_layers(model: BoltzmannMachine, statistics: Statistics) -> None:
    """A model with large weights stays as it is."""
    (weights, biases, log_variance), mean = model.tensors(), statistics.mean
    untouched = {
        id(parameter): name
        for name, parameter in model.named_parameters()
        if id(parameter) not in map(id, weights) and parameter.requires_grad and not parameter.any()
    }
    if not untouched:
        return
    is_other = log_variance is None and not model.domain.discrete
    if not (is_other or _has_small_weights(model)):
        if log_variance is not None:
            warnings.warn(
                f"The model's weights have been set, so fit leaves "
                f"{' and '.join(untouched.values())} at zero instead of starting from the data. "
                "That suits only standardised data.",
                RuntimeWarning,
                stacklevel=9,
            )
        return

    weight = weights[0]
    if log_variance is not None:
        if id(log_variance) in untouched:
            log_variance.copy_(2 * statistics.spread.log())
        visible_bias, inputs = mean, mean * (-log_variance).exp()
        if weight.requires_grad:
            std = (0.5 * log_variance).exp()
            unit = torch.minimum(std.square() / statistics.spread, statistics.spread)
            size = min(_GAUSSIAN_STD, _GAUSSIAN_NORM / sum(map(math.sqrt, weight.shape)))
            weight.mul_(size / INITIAL_STD * unit[:, None])
            if id(biases[1]) not in untouched:  # Nothing will cancel the data's offset.
                weight.div_((inputs @ weight.double()).abs().clamp(min=1))
    elif is_other:
        match_mean(model, statistics, untouched)
        visible_bias, inputs = biases[0], scaled(model.layers()[0], mean)
    else:
        visible_bias, inputs = model.domain.smoothed_bias(mean, statistics.n_rows), mean
    # With these biases, each layer's mean input from the others is zero.
    sides = model.view().sides()
    undecided = [scaled(x, sides.undecided(i)) if i else mean for i, x in enumerate(sides.units)]
    for i, bias in enumerate(biases):
        if id(bias) in untouched:
            above = (weights[i] * undecided[i + 1]).sum(1) if i < len(weights) else 0
            if i == 0:
                bias.copy_((visible_bias - above).view_as(bias))
            else:
                below = inputs @ weight.double() if i == 1 else undecided[i - 1] @ weights[i - 1]
                bias.copy_((-below - above).view_as(bias))


def match_mean(model: BoltzmannMachine, statistics: Statistics, free: Container[int]) -> None:
    """Give visibles of any kind the data's mean, by bisection.

    It shifts those of their parameters that raise that mean, and whose ids are ``free``.
    """
    given, zeros = model.layers()[0], torch.zeros_like(statistics.mean)
    layer = model.view().units(zeros.dtype)[0]
    own, start = layer.tensors(), layer.mean(zeros)
    raising = {
        name: x
        for name, x in given.tensors().items()
        if id(x) in free
        and x.shape == zeros.shape
        and (layer.replace(**{name: own[name] + 0.1}).mean(zeros) > start).all()
    }
    # A column that never leaves a bound would have an infinite bias.
    ends = (
        x.lerp(start, 1 / statistics.n_rows).where(x.isfinite(), x) for x in layer.extremes(zeros)
    )
    target, place = statistics.mean.clamp(*ends), zeros
    for step in range(1, _BISECTIONS):
        moved = layer.replace(**{name: own[name] + place.sinh() for name in raising})
        towards = (target - moved.mean(zeros)).sign()
        towards = towards.where(moved.log_partition(zeros).isfinite(), -place.sign())
        place = place + towards * _REACH / 2**step
    for parameter in raising.values():
        parameter += place.sinh().to(parameter)
