"""The learning rate of `fit`."""

import math

from fastrbm.models.layered import LayeredModel
from fastrbm.models.model import Model

# Early on, Adam moves all the weights in concert. At the full rate that splits the model into
# modes within a few steps, before the chains can follow.
_WARM_UP = 0.2


def fraction(step: int, n_steps: int) -> float:
    """Return a step's share of the peak rate: a quadratic rise, then a linear fall."""
    rise = _WARM_UP * n_steps
    return min(((step + 1) / rise) ** 2, (n_steps - step) / (n_steps - rise), 1.0)


def default_peak(model: Model, n_steps: int, *, enhanced: bool = False) -> float:
    """Return a rate that suits the model and the length of the run.

    Adam moves every weight by about the rate, so a wider model needs a smaller one; a long run
    can afford one. The constants were chosen on validation splits (see docs/training.md).
    """
    factor, ceiling = (6.0, 0.15) if model.domain.discrete else (1.2, 0.08)
    if not isinstance(model, LayeredModel):
        ceiling = 0.05
    elif enhanced and not model.domain.discrete:
        # Its offsets follow the chains, so a step is far off whenever they crowd into one mode.
        ceiling = 0.03
    by_width = factor / width(model)
    return min(ceiling, by_width, 1.5 / math.sqrt(max(n_steps, 1))) / _gap(model)


def variance_boost(default: float, n_steps: int) -> float:
    """Return how much faster than its weights a log-variance learns, if it has far to go."""
    return max(1.0, min(0.1, 25 / max(n_steps, 1)) / default)


def default_bound(model: LayeredModel) -> float:
    """Return the upper bound of an adaptive rate for SGD.

    For Gaussian visibles at 4096 x 500 it is that of Cho, Raiko and Ilin: 0.001, and half as much
    for a deep model.
    """
    factor = 15.0 if model.domain.discrete else 1.43
    return min(0.1, factor / width(model)) / min(len(model.tensors().weights), 2) / _gap(model) ** 2


def _gap(model: Model) -> float:
    """A spin's weights act as twice those of a bit, and have twice the gradient."""
    return 2 if model.domain.kind == "spin" else 1


def width(model: Model) -> float:
    """Return the side of a square as large as the largest weight matrix."""
    return math.sqrt(max(x.numel() for x in model.parameters() if x.ndim == 2))
