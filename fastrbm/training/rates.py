"""The learning rate of `fit`."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fastrbm.models.machine import BoltzmannMachine
from fastrbm.models.model import Model
from fastrbm.models.rbm import RestrictedModel
from fastrbm.models.recurrent import Recurrent
from fastrbm.units.bernoulli import Bernoulli

# Early on, Adam moves all the weights in concert. At the full rate that splits the model into
# modes within a few steps, before the chains can follow.
_WARM_UP = 0.2


_LARGEST = torch.finfo(torch.float32).max


def as_tensor(rate: float, like: Tensor) -> Tensor:
    """A graph would freeze a number. Torch's fused optimisers take float32 for any model."""
    return like.new_full((), min(rate, _LARGEST), dtype=torch.float32)


@dataclass
class Schedule:
    """A quadratic rise of each group's rate to its "peak", and then a linear fall."""

    optimiser: torch.optim.Optimizer
    peak: float  # The machine's
    n_steps: int
    is_adaptive: bool  # Then the steps set their own rate.
    ceiling: float = 1.0  # On the share of the peak

    def share(self, step: int) -> float:
        rise = _WARM_UP * self.n_steps
        fall = (self.n_steps - step) / (self.n_steps - rise)
        return min(((step + 1) / rise) ** 2, fall, self.ceiling)

    def set(self, step: int) -> None:
        for group in () if self.is_adaptive else self.optimiser.param_groups:
            group["lr"].fill_(min(group["peak"] * self.share(step), _LARGEST))

    def rate(self, step: int) -> float:
        """Return the machine's rate at a step that has just been taken."""
        if self.is_adaptive:
            return min(float(self.optimiser.param_groups[0]["lr"]), self.peak)
        return self.peak * self.share(step)


def default_peak(model: Model, n_steps: int, *, enhanced: bool = False) -> float:
    """Return a rate that suits the model and the length of the run.

    Adam moves every weight by about the rate, so a wider model needs a smaller one; a long run
    can afford one. The constants were chosen on validation splits (see docs/training.md).
    """
    factor, ceiling = (6.0, 0.15) if model.domain.discrete else (1.2, 0.08)
    if not isinstance(model, BoltzmannMachine):
        ceiling = 0.05
    elif enhanced and not model.domain.discrete:
        # Its offsets follow the chains, so a step is far off whenever they crowd into one mode.
        ceiling = 0.03
    by_width = factor / width(model)
    return min(ceiling, by_width, 1.5 / math.sqrt(max(n_steps, 1))) / _gap(model)


def run_peak(model: Model, n_steps: int, *, enhanced: bool = False) -> float:
    """Return `default_peak`, or in a very short run the least that gets a wide model anywhere."""
    least = model.domain.discrete * min(0.03, 1 / max(n_steps, 1)) / _gap(model)
    return max(default_peak(model, n_steps, enhanced=enhanced), least)


def trial_peak(model: Model | Recurrent, n_steps: int) -> float | None:
    """Return a higher rate than the default where that pays, once overfitting is watched for."""
    if isinstance(model, RestrictedModel) and model.domain.discrete:
        return default_peak(model, n_steps // 8)
    return None


def variance_boost(default: float, n_steps: int) -> float:
    """Return how much faster than its weights a log-variance learns, if it has far to go."""
    return max(1.0, min(0.1, 25 / max(n_steps, 1)) / default)


def default_bound(model: BoltzmannMachine) -> float:
    """Return the upper bound of an adaptive rate for SGD.

    For Gaussian visibles at 4096 x 500 it is that of Cho, Raiko and Ilin: 0.001, and half as much
    for a deep model.
    """
    factor = 15.0 if model.domain.discrete else 1.43
    return min(0.1, factor / width(model)) / min(len(model.tensors().weights), 2) / _gap(model) ** 2


def _gap(model: Model) -> float:
    """Spins and real hidden units vary twice as far as bits, and so do their weights' effects."""
    layers = model.view().layers[1:] if isinstance(model, BoltzmannMachine) else ()
    are_bits = all(isinstance(x, Bernoulli) for x in layers)
    return (2 if model.domain.kind == "spin" else 1) * (1 if are_bits else 2)


def width(model: Model) -> float:
    """Return the side of a square as large as the largest weight matrix."""
    tensors = model.tensors().weights if isinstance(model, BoltzmannMachine) else model.parameters()
    return math.sqrt(max(x.numel() for x in tensors if x.ndim == 2))
