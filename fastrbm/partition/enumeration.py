"""The exact partition function of a small model."""

import math

import torch

from fastrbm._arguments import count
from fastrbm.views.protocol import Viewable, view_of

_CHUNK = 2**12


def exact_log_z(model: Viewable, *, max_units: int = 25) -> float:
    """Return log Z in nats, summed in float64 over every state of the odd or the even layers.

    The time doubles with each of their units, so more than ``max_units`` are refused.

    Example:
        >>> model = fastrbm.RBM(3, 2)
        >>> _ = model.weight.detach().zero_()
        >>> round(exact_log_z(model) / math.log(2), 6)
        5.0
    """
    view = view_of(model)
    units = view.n_enumerated
    if units > min(count("max_units", max_units), 62):
        raise ValueError(
            f"exact_log_z would sum over the 2^{units} states of {units} units, and max_units is "
            f"{max_units}. Estimate log Z with fastrbm.ais instead."
        )
    positions = torch.arange(units)
    total = torch.tensor(-math.inf, dtype=torch.float64)
    for first in range(0, 2**units, _CHUNK):
        states = torch.arange(first, min(first + _CHUNK, 2**units))
        terms = view.log_marginal(states[:, None] >> positions & 1)
        total = total.logaddexp(terms.logsumexp(0).cpu())
    if not total.isfinite():
        raise ValueError(f"log Z is {total.item()}: the model's parameters are not all finite.")
    return total.item()
