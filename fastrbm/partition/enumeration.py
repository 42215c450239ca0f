"""The exact partition function of a small model."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fastrbm._arguments import count
from fastrbm.modes.enumeration import CHUNK, every_state
from fastrbm.views.protocol import UNCOUNTABLE, View, Viewable, view_of

# At a million states a second, this many units take a fortnight.
_MOST_UNITS = 40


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
    view.require_chains(0)
    return summed(view, view.log_marginal, max_units, CHUNK).item()


def summed(view: View, terms: Callable[[Tensor], Tensor], max_units: int, chunk: int) -> Tensor:
    """Return the log of the sum of ``exp(terms(bits))`` over the states of ``view``."""
    units, chunk = view.n_enumerated, max(chunk, 1)
    if units == UNCOUNTABLE:
        raise ValueError(
            "exact_log_z sums over the odd or the even layers, which must then all be Bernoulli, "
            "Spin or Categorical. Estimate log Z with fastrbm.ais instead."
        )
    if units > min(count("max_units", max_units), _MOST_UNITS):
        limit = f"max_units is {max_units}"
        if units > _MOST_UNITS:
            limit += f", which counts only up to {_MOST_UNITS}"
        raise ValueError(
            f"exact_log_z would sum over the 2^{units} states of {units} units, and "
            f"{limit}. Estimate log Z with fastrbm.ais instead, or a Recurrent model's ais."
        )
    total = torch.tensor(-math.inf, dtype=torch.float64)
    for bits in every_state(units, chunk):
        part = terms(bits).logsumexp(0)
        total = part.logaddexp(total.to(part))
    if not (finite := total.isfinite()).all():
        bad = total[~finite][0].item()
        raise ValueError(f"log Z is {bad}: the model's parameters are not all finite.")
    return total
